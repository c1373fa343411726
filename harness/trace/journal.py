"""What each of the command's processes writes down as it goes, since it may be killed."""

import contextlib
import mmap
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NoReturn

from kernelgauge.exit_codes import ExitCode
from kernelgauge.model.errors import Unsupported, UsageError, describe
from kernelgauge.model.status import Failure
from kernelgauge.workers.command.records import keep

_COUNTS_BYTES: Final = 1 << 20  # two counts for each op. The file is sparse.
_STOP_FILE: Final = "stop"  # Its one byte is set when the run is to end.
_MOST_REMARKS: Final = 3  # of each sort for one op. Later ones mostly repeat them.
_WAIT_FOR_RANKS_S: Final = 5.0


@dataclass(frozen=True)
class CallSite:
    module: str = ""  # its path in the model, and its class
    stack: tuple[str, ...] = ()  # the user's lines, the innermost first


@dataclass(frozen=True)
class WrongCall:
    op: str
    call: int
    failure: Failure
    site: CallSite  # In a backward pass, that of the forward call.
    is_backward: bool = False
    rank: int | None = None
    found_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Remark:
    sentence: str
    is_unchecked: bool  # Otherwise it is a note, which changes no exit code.


@dataclass(frozen=True)
class OpCounts:
    op: str
    file: str
    at: int  # the index of its calls. That of the judged ones follows.

    def read(self) -> tuple[int, int]:
        counts = memoryview(Path(self.file).read_bytes()).cast("q")
        return counts[self.at], counts[self.at + 1]


@dataclass(frozen=True)
class Watching:
    """A process has a stand-in for this op's function."""

    op: str


def rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def context_of(call: int) -> str:
    return f"call {call} of a traced run"


def bundle_prefix() -> str:
    return "" if rank() is None else f"rank{rank()}-"


def _mapped(file: Path, size: int) -> mmap.mmap:
    """A launch may take less time than a few system calls, so these files are mapped."""
    try:
        with file.open("a+b") as stream:
            stream.truncate(size)
            return mmap.mmap(stream.fileno(), size)
    except FileNotFoundError:  # A process may outlive the command.
        return mmap.mmap(-1, size)


def is_stopped(folder: Path) -> bool:
    return bool(_mapped(folder / _STOP_FILE, 1)[0])


class Journal:
    """Its memory and its files grow with the number of ops, and not with that of calls."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._stop = folder, _mapped(folder / _STOP_FILE, 1)
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._places: dict[str, int] = {}  # see `OpCounts.at`
        self._counts = memoryview(b"").cast("q")
        self._said: set[tuple[str, str]] = set()
        self._remarks: Counter[tuple[str, bool]] = Counter()

    def watching(self, op: str) -> None:
        keep(self._folder, Watching(op))

    def _place_of(self, op: str) -> int:
        if op not in self._places:
            file = self._folder / f"{os.getpid()}.counts"
            if not self._places:
                self._counts = memoryview(_mapped(file, _COUNTS_BYTES)).cast("q")
            self._places[op] = 2 * len(self._places)
            keep(self._folder, OpCounts(op, str(file), self._places[op]))
        return self._places[op]

    def calls_of(self, op: str) -> int:
        at = self._place_of(op)
        return self._counts[at]

    def next_call(self, op: str) -> int:
        """Count a call, and return its number. It ends a process whose run has been stopped."""
        self.end_if_stopped()
        at = self._place_of(op)
        self._counts[at] += 1
        return self._counts[at]

    def judged(self, op: str) -> None:
        at = self._place_of(op)
        self._counts[at + 1] += 1

    def unchecked(self, op: str, call: int | None, reason: str) -> None:
        subject = op if call is None else f"call {call} of {op}"
        self._remark(op, reason, Remark(f"{subject} could not be judged: {reason}", True))

    def note(self, op: str, topic: str, sentence: str) -> None:
        self._remark(op, topic, Remark(sentence, False))

    def _remark(self, op: str, topic: str, remark: Remark) -> None:
        sort = (op, remark.is_unchecked)
        if (op, topic) not in self._said and self._remarks[sort] < _MOST_REMARKS:
            self._said.add((op, topic))
            self._remarks[sort] += 1
            keep(self._folder, remark)

    def end_if_stopped(self) -> None:
        if self._stop[0]:
            _end_process()

    def stop(self, reason: WrongCall | Exception) -> NoReturn:
        """End the run. An exception would not do, since the script might catch it and go on."""
        keep(self._folder, reason)
        with contextlib.suppress(FileNotFoundError):
            if isinstance(reason, WrongCall) and reason.rank is not None:
                self._wait_for_other_ranks()
        self._stop[0] = 1
        _end_process()

    def _wait_for_other_ranks(self) -> None:
        """They may be about to find the same, and their launcher kills them once one has ended."""
        (self._folder / f"{os.getpid()}.found").touch()
        text = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "")
        ranks, deadline = int(text) if text.isdecimal() else 1, time.time() + _WAIT_FOR_RANKS_S
        while len(list(self._folder.glob("*.found"))) < ranks and time.time() < deadline:
            time.sleep(0.05)

    def unchecked_for(self, op: str, call: int, error: Exception) -> None:
        """An error of ours leaves the call unjudged, and never reaches the user's code."""
        is_worded = isinstance(error, Unsupported | UsageError)
        self.unchecked(op, call, str(error) if is_worded else describe(error))

    @contextlib.contextmanager
    def unchecked_on_error(self, op: str, call: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.unchecked_for(op, call, error)


def _end_process() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(ExitCode.FAILED)
