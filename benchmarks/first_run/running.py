"""The process of one piece, and the files that it leaves."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Final

from first_run import archive, turns
from first_run.machine import ROOT
from first_run.plan import INPUT, Piece
from first_run.records import LOGS, Outcome

GRACE_S: Final = 6.0  # for a piece to write what it has, once it is interrupted
_MOST_LOG_BYTES: Final = 256 << 10
_LINES_KEPT: Final = 30
_ERROR_LINES_KEPT: Final = 8
_LONGEST_LINE: Final = 400
_OUTCOMES: Final = {1: Outcome.FAILED, 3: Outcome.UNCHECKED}


def _ends_of(log: Path) -> bytes:
    size, half = log.stat().st_size, _MOST_LOG_BYTES // 2
    with log.open("rb") as stream:
        if size <= _MOST_LOG_BYTES:
            return stream.read(_MOST_LOG_BYTES)
        head = stream.read(half)
        stream.seek(size - half)
        return head + b"\n[the middle of this log was cut]\n" + stream.read(half)


class RunningPiece:
    def __init__(
        self, piece: Piece, folder: Path, environment: Mapping[str, str], deadline: float
    ) -> None:
        """A piece that waits for its turn ends its untimed work at the `deadline` by itself."""
        self.piece, self.deadline, self.started = piece, deadline, time.monotonic()
        self.has_full_share = True
        self._folder, self._ready = folder, folder.with_suffix(".ready")
        self._awaits_turn = piece.prepares and piece.alone_s > 0
        self._kill_at: float | None = None
        self._waited_s = 0.0
        if self._awaits_turn:
            turn = {turns.READY_FILE: str(self._ready), turns.DEADLINE: str(deadline)}
            environment, self.deadline = {**environment, **turn}, deadline + GRACE_S
        arguments = [folder / item if isinstance(item, Path) else item for item in piece.arguments]
        with (folder / LOGS[0]).open("wb") as output, (folder / LOGS[1]).open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE if self._awaits_turn else subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                bufsize=0,
                process_group=0,
            )

    @property
    def is_waiting(self) -> bool:
        return self._awaits_turn and self._kill_at is None and self._ready.exists()

    @property
    def has_ended_its_turn(self) -> bool:
        return self._ready.with_suffix(turns.TURN_OVER).exists()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started - self._waited_s

    def give_turn(self, deadline: float) -> None:
        self._waited_s = time.time() - self._ready.stat().st_mtime
        self._awaits_turn, self.deadline = False, deadline
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # It has died, which `has_ended` will show.
            self._process.stdin.write(b"\n")

    def interrupt(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + GRACE_S
            self._process.send_signal(signal.SIGINT)

    def has_ended(self) -> bool:
        """Call this often, since it also enforces the deadline."""
        is_overdue = self._kill_at is not None and time.monotonic() > self._kill_at
        if self._process.poll() is not None or is_overdue:
            self.kill()
        elif not self.is_waiting and time.monotonic() > self.deadline:
            self.interrupt()
        return self._process.returncode is not None

    def kill(self) -> None:
        """With all that it has started. Pool workers have groups of their own, and follow it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self._process.stdin is not None:
            self._process.stdin.close()

    @property
    def outcome(self) -> Outcome:
        code = self._process.returncode
        if code in self.piece.passing_codes:
            return Outcome.PASSED
        if code == turns.INTERRUPTED or self._kill_at is not None:
            return Outcome.STOPPED if self.has_full_share else Outcome.CUT_SHORT
        return _OUTCOMES.get(code, Outcome.ERROR)

    def files(self) -> dict[str, bytes]:
        found = {}
        for file in sorted(self._folder.rglob("*")):
            name = str(file.relative_to(self._folder))
            if file.is_file() and file.stat().st_size and archive.is_plain(name) and name != INPUT:
                found[name] = _ends_of(file) if name in LOGS else file.read_bytes()
        return found

    def last_lines(self) -> list[str]:
        output, errors = (
            _ends_of(self._folder / log).decode(errors="replace").splitlines() for log in LOGS
        )
        lines = output[-_LINES_KEPT:]
        if self.outcome is not Outcome.PASSED:
            lines += errors[-_ERROR_LINES_KEPT:]
        return [line[:_LONGEST_LINE] for line in lines]
