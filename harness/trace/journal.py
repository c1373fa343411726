"""What each of the command's processes writes down as it goes, since it may be killed."""

import contextlib
import os
import struct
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

_COUNTS: Final = struct.Struct("qq")  # of one op: its calls, and those of them that were judged
_STOP_FILE: Final = "stop"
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
    offset: int

    def read(self) -> tuple[int, int]:
        return _COUNTS.unpack_from(Path(self.file).read_bytes(), self.offset)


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


def bundle_prefix() -> str:
    return "" if rank() is None else f"rank{rank()}-"


def is_stopped(folder: Path) -> bool:
    return (folder / _STOP_FILE).exists()


class Journal:
    """Its memory and its files grow with the number of ops, and not with that of calls."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._stop_file = folder, str(folder / _STOP_FILE)
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._counts: dict[str, list[int]] = {}  # calls, judged, and the offset in the file
        self._descriptor: int | None = None
        self._said: set[tuple[str, str]] = set()
        self._remarks: Counter[tuple[str, bool]] = Counter()

    def watching(self, op: str) -> None:
        keep(self._folder, Watching(op))

    def calls_of(self, op: str) -> int:
        return self._counts[op][0] if op in self._counts else 0

    def next_call(self, op: str) -> int:
        """Count a call, and return its number. It ends a process whose run has been stopped."""
        self.end_if_stopped()
        if op not in self._counts:
            self._counts[op] = [0, 0, len(self._counts) * _COUNTS.size]
            self._write(op)
            keep(self._folder, OpCounts(op, str(self._file()), self._counts[op][2]))
        self._counts[op][0] += 1
        self._write(op)
        return self._counts[op][0]

    def judged(self, op: str) -> None:
        self._counts[op][1] += 1
        self._write(op)

    def _file(self) -> Path:
        return self._folder / f"{os.getpid()}.counts"

    def _write(self, op: str) -> None:
        calls, judged, offset = self._counts[op]
        with contextlib.suppress(FileNotFoundError):  # A process may outlive the command.
            if self._descriptor is None:
                self._descriptor = os.open(self._file(), os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._descriptor, _COUNTS.pack(calls, judged), offset)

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
        if os.access(self._stop_file, os.F_OK):
            _end_process()

    def stop(self, reason: WrongCall | Exception) -> NoReturn:
        """End the run. An exception would not do, since the script might catch it and go on."""
        keep(self._folder, reason)
        with contextlib.suppress(FileNotFoundError):
            if isinstance(reason, WrongCall) and reason.rank is not None:
                self._wait_for_other_ranks()
            Path(self._stop_file).touch()
        _end_process()

    def _wait_for_other_ranks(self) -> None:
        """They may be about to find the same, and their launcher kills them once one has ended."""
        (self._folder / f"{os.getpid()}.found").touch()
        text = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "")
        ranks, deadline = int(text) if text.isdecimal() else 1, time.time() + _WAIT_FOR_RANKS_S
        while len(list(self._folder.glob("*.found"))) < ranks and time.time() < deadline:
            time.sleep(0.05)

    @contextlib.contextmanager
    def unchecked_on_error(self, op: str, call: int) -> Iterator[None]:
        """An error of ours leaves the call unjudged, and never reaches the user's code."""
        try:
            yield
        except Exception as error:
            is_worded = isinstance(error, Unsupported | UsageError)
            self.unchecked(op, call, str(error) if is_worded else describe(error))


def _end_process() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(ExitCode.FAILED)
