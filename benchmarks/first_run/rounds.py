"""Spend one call on the pieces that are left.

The call goes in rounds. In each, untimed work first runs on all cores, which also fills the
compilers' caches. Then each piece that times has the machine alone.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Final

from first_run.plan import INPUT, WEIGHTS, Piece
from first_run.progress import Progress
from first_run.records import RESULT, Attempt, Outcome, Setting
from first_run.running import GRACE_S, RunningPiece

_POLL_S: Final = 0.1
_LEAST_SHARE: Final = 0.04  # of a call. No piece is begun with less time than that.
_LEAST_ROUND_SHARE: Final = 0.12
_MOST_TIMED_SHARE: Final = 0.45  # of a round, that is set aside for timing
_FULL_CALL_SHARE: Final = 0.75  # A round that begins with this much of a call counts as all of it.
_NOMINAL_S: Final = 30.0  # Each stage is charged this for a piece that runs, until it has ended.


class Rounds:
    def __init__(
        self,
        pieces: Sequence[Piece],
        progress: Progress,
        environment: Mapping[str, str],
        folder: Path,
        jobs: int,
        span: tuple[float, float],
        on_attempt: Callable[[Attempt], None],
    ) -> None:
        """`span` is the call's start and end, by `time.monotonic`."""
        self._pieces, self._progress, self._environment = pieces, progress, environment
        self._folder, self._jobs, self._on_attempt = folder, jobs, on_attempt
        self._limit_s = span[1] - span[0]
        self._end = span[1] - GRACE_S
        self._running: list[RunningPiece] = []
        self._spent: Counter[str] = Counter()  # seconds, by stage
        self._started = 0
        self._is_full_round = True
        self.to_repeat: set[str] = set()  # These run once more, even if they have finished.
        self.is_interrupted = False  # A signal handler sets this.

    def run(self) -> None:
        try:
            while not self.is_interrupted and self._left_s() > _LEAST_ROUND_SHARE * self._limit_s:
                if not (pieces := self._next_round()):
                    break
                self._round(pieces)
        finally:
            for running in self._running:
                running.kill()

    def _left_s(self) -> float:
        return self._end - time.monotonic()

    def _is_left(self, name: str) -> bool:
        return name in self.to_repeat or self._progress.is_left(name)

    def _rank(self, piece: Piece) -> tuple[bool, int]:
        return self._progress.passed_with_other_code(piece.name), piece.rank

    def _next_round(self) -> list[Piece]:
        """The most valuable pieces that are left, with no more to time than fits."""
        left = [piece for piece in self._pieces if self._is_left(piece.name)]
        names = {piece.name for piece in left}
        left = [piece for piece in left if piece.needs not in names]
        best = min(map(self._rank, left), default=None)
        left = [piece for piece in left if self._rank(piece) == best]
        left.sort(key=lambda piece: len(self._progress.outcomes(piece.name)))
        chosen, timed_s = [], 0.0
        for piece in left:
            fits = timed_s + piece.alone_s <= _MOST_TIMED_SHARE * self._left_s()
            if fits or not (timed_s and piece.alone_s):
                chosen.append(piece)
                timed_s += piece.alone_s
        return chosen

    def _round(self, pieces: list[Piece]) -> None:
        self._is_full_round = self._left_s() >= _FULL_CALL_SHARE * self._limit_s
        timed_s = sum(piece.alone_s for piece in pieces)
        timed_s = min(timed_s, _MOST_TIMED_SHARE * self._left_s())
        self._run_untimed([piece for piece in pieces if piece.prepares], self._end - timed_s)
        waiting = {running.piece.name: running for running in self._running}
        timed = [piece for piece in pieces if piece.name in waiting or not piece.prepares]
        # The costliest go first, since they may go on judging during the turns of the others.
        timed.sort(key=lambda piece: -piece.alone_s)
        while timed and not self.is_interrupted and self._left_s() > 0:
            deadline = time.monotonic() + self._turn_s(timed)
            piece = timed.pop(0)
            running = waiting.get(piece.name) or self._start(piece, deadline)
            if piece.prepares:
                running.give_turn(deadline)
            while running in self._running and not running.has_ended_its_turn:
                self._poll()
            running.deadline = self._end
        while not all(running.is_waiting for running in self._running):
            self._poll()
        self._stop_all()

    def _turn_s(self, timed: Sequence[Piece]) -> float:
        """The first may take twice its part of the time, if that leaves the others half theirs."""
        own_s, all_s = timed[0].alone_s, sum(piece.alone_s for piece in timed)
        left_s = self._left_s()
        fair_s = left_s * own_s / all_s
        return max(fair_s, min(2 * fair_s, left_s - (all_s - own_s) / 2))

    def _run_untimed(self, queue: list[Piece], end: float) -> None:
        while True:
            busy = [running for running in self._running if not running.is_waiting]
            if self.is_interrupted or end - time.monotonic() < _LEAST_SHARE * self._limit_s:
                queue.clear()
            if not (queue or busy):
                return
            piece = min(queue, key=self._usage_of_stage, default=None)
            cores = sum(running.piece.cores for running in busy)
            if piece is not None and (not busy or cores + piece.cores <= self._jobs):
                queue.remove(piece)
                self._start_untimed(piece, end)
            else:
                self._poll()

    def _usage_of_stage(self, piece: Piece) -> float:
        count = 1 + sum(running.piece.stage == piece.stage for running in self._running)
        return (self._spent[piece.stage] + count * _NOMINAL_S) / WEIGHTS.get(piece.stage, 1)

    def _start_untimed(self, piece: Piece, end: float) -> None:
        was_stopped = Outcome.STOPPED in self._progress.outcomes(piece.name)
        wanted_s = self._limit_s * (1 if was_stopped else piece.share)
        given_s = min(wanted_s, end - time.monotonic())
        running = self._start(piece, time.monotonic() + given_s)
        # No round has more for it than what timing leaves of a full call.
        most_s = (1 - _MOST_TIMED_SHARE) * _FULL_CALL_SHARE * self._limit_s
        running.has_full_share = given_s >= min(wanted_s, most_s) and (
            self._is_full_round or not piece.alone_s
        )

    def _start(self, piece: Piece, deadline: float) -> RunningPiece:
        self._started += 1
        folder = self._folder / str(self._started)
        folder.mkdir(parents=True)
        for attempt in self._progress.attempts_at(piece.needs, same_code=True):
            if content := self._progress.files.get(f"{attempt.folder}/{RESULT}"):
                (folder / INPUT).write_bytes(content)
        running = RunningPiece(piece, folder, self._environment, deadline)
        running.has_full_share = self._is_full_round
        self._running.append(running)
        return running

    def _poll(self) -> None:
        if self.is_interrupted:
            return self._stop_all()
        time.sleep(_POLL_S)
        self._collect()

    def _collect(self) -> None:
        for running in [running for running in self._running if running.has_ended()]:
            self._running.remove(running)
            self._spent[running.piece.stage] += round(running.seconds)
            self._record(running)

    def _stop_all(self) -> None:
        self._collect()
        for running in self._running:
            running.has_full_share = False
            running.interrupt()
        while self._running:
            time.sleep(_POLL_S)
            self._collect()

    def _record(self, running: RunningPiece) -> None:
        progress, name = self._progress, running.piece.name
        top = "results" if progress.calls[-1].setting is Setting.CARD else "no-measurement"
        folder = f"{top}/{name}.{len(progress.attempts) + 1}"
        attempt = Attempt(
            piece=name,
            call=len(progress.calls) - 1,
            outcome=running.outcome,
            seconds=round(running.seconds, 1),
            folder=folder,
            lines=running.last_lines(),
        )
        progress.files |= {f"{folder}/{file}": content for file, content in running.files().items()}
        progress.attempts.append(attempt)
        self.to_repeat.discard(name)
        self._on_attempt(attempt)
