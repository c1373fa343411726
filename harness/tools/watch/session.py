"""The rounds of `check --watch`. Nothing here imports torch.

Each job has a new worker, forked from a server that has imported no code of the user's. So nothing
of the code before an edit is left in memory. An op has a result only while no save has reached it.
"""

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final, Protocol

from kernelgauge.check.jobs.job import CheckJob, Heartbeat
from kernelgauge.check.results import DtypeResult, OpResult
from kernelgauge.check.scheduler import CheckRun, result_of_broken
from kernelgauge.check.settings import CheckSettings
from kernelgauge.model.errors import UsageError
from kernelgauge.model.status import Failure
from kernelgauge.tools.watch import last_failure, recording
from kernelgauge.tools.watch.recording import CATALOG, LoggedUse
from kernelgauge.tools.watch.saves import Edit, Saves
from kernelgauge.tools.watch.stamps import stamp_of
from kernelgauge.tools.watch.uses import FileUses, real_path
from kernelgauge.workers import pool
from kernelgauge.workers.catalog import Catalog, OpSummary
from kernelgauge.workers.isolation import Lost

_IDLE_NAP_S: Final = 0.03


@dataclass(frozen=True)
class RoundPlan:
    catalog: Catalog
    settings: CheckSettings
    outputs: Sequence[Path]  # the files that the command writes
    folders: Sequence[Path]  # those that are targets, where new ops may appear


class WatchListener(Protocol):
    def began(self, saved: Sequence[Path]) -> None: ...
    def replayed(self, label: str, *, is_fixed: bool) -> None: ...
    def failing(self, label: str, failure: Failure) -> None: ...
    def checked(self, result: OpResult) -> None: ...
    def progress(self, parts: int) -> contextlib.AbstractContextManager[Any]: ...
    def ended(self, session: "WatchSession") -> None: ...


class _Abandoned(Exception):
    """A save, or the wish to stop, has ended the round early."""


class WatchSession:
    def __init__(
        self, plan: Callable[[pool.RunJobs], RoundPlan], listener: WatchListener, scratch: Path
    ) -> None:
        """`plan` reads the settings and finds the ops, with the pool that it is given."""
        self._plan, self._listener = plan, listener
        self._uses = FileUses(scratch / "uses")
        self._saves = Saves(self._uses)
        self.error = ""  # why the last round could not find the ops
        self._is_current = False  # The ops have been found since the last save.
        self._is_stopping = False
        self._settings: CheckSettings | None = None
        self._ops: dict[str, OpSummary] = {}
        self._broken: list[OpResult] = []
        self._results: dict[str, OpResult] = {}
        self._unfinished: dict[str, OpResult] = {}  # what is known so far of the other ops
        self._last_failed: dict[str, OpResult] = {}  # kept after a fix, since an edit may undo it
        self._failing: set[str] = set()  # the ops whose last verdict was a failure
        self._in_server: dict[str, str] = {}  # the stamps of the modules that it has imported

    @property
    def results(self) -> list[OpResult]:
        """The state of all ops. One that a save has reached is `unchecked` until it has run."""
        if self._settings is None:
            return []
        waiting = CheckRun([self._ops[label] for label in self._waiting()], self._settings)
        known = {result.label: result for result in waiting.results}
        known |= self._unfinished | self._results
        return [*self._broken, *(self._with_doubts(known[label]) for label in self._ops)]

    @property
    def is_finished(self) -> bool:
        """Whether each op has a verdict on the files as they are now."""
        return self._is_current and not self._waiting()

    def stop(self) -> None:
        """Have `run` return soon. A signal handler may call this."""
        self._is_stopping = True

    def run(self) -> None:
        with contextlib.closing(self._saves):
            try:
                self._saves.watch([Path.cwd()])
                self._warm_up()
                while not self._is_stopping:
                    self._round()
                    while not (self._is_stopping or self._saves.look()):
                        time.sleep(_IDLE_NAP_S)
            except (_Abandoned, OSError, EOFError):
                if not self._is_stopping:  # Ctrl-C also ends a fork server that is still starting.
                    raise
            self._saves.look(thoroughly=True)
            self._drop_reached(self._saves.take())

    def _warm_up(self) -> None:
        described = pool.run_one(recording.describe_server, None)
        if isinstance(described, Lost):
            raise UsageError(f"no worker could start: {described.message}")
        server, self._in_server = described
        os.kill(server, signal.SIGUSR2)  # see `workers.preload`

    def _waiting(self) -> list[str]:
        return [label for label in self._ops if label not in self._results]

    def _with_doubts(self, result: OpResult) -> OpResult:
        doubts = [
            f"{path} keeps changing while the ops run, and they may read it. If it is an output, "
            "write it outside the project or in a hidden folder"
            for path in sorted(self._saves.restless)
        ]
        parts = []
        for part in result.parts:
            obligations = replace(part.obligations, sentences=[*part.unchecked, *doubts])
            parts.append(replace(part, obligations=obligations))
        return replace(result, parts=parts)

    def _drop_reached(self, edit: Edit) -> None:
        if edit.files:
            self._is_current = False
            self._unfinished.clear()
        for label in list(self._results):
            if edit.reaches_all or label in edit.labels:
                del self._results[label]

    def _round(self) -> None:
        self._saves.settle()
        self._saves.look(thoroughly=True)
        edit = self._saves.begin_round()
        self._drop_reached(edit)
        for file, stamp in self._in_server.items():
            if stamp_of(file) != stamp:
                raise UsageError(f"{file} has changed, and is imported only once: start again")
        self._listener.began(sorted(edit.files))
        try:
            self._find_ops()
            self._replay_last_failures()
            self._search(first=edit.labels)
        except _Abandoned:
            return
        except UsageError as error:
            if not edit.files and not self._saves.look(thoroughly=True):
                raise  # Nothing has been saved yet, so the command itself is wrong.
            self.error, self._is_current = str(error), True
            self._ops, self._broken, self._results = {}, [], {}
        finally:
            self._saves.end_round()
        if not self._saves.look():
            self._listener.ended(self)

    def _on_turn(self) -> None:
        if self._is_stopping or self._saves.look():
            raise _Abandoned

    def _run_jobs(
        self, work: Callable[..., Any], jobs: Iterable[Any], **options: Any
    ) -> Iterator[tuple[Any, Any]]:
        logged = functools.partial(recording.logged, work, str(self._uses.log))
        outcomes = pool.run_jobs(logged, jobs, on_turn=self._on_turn, **options)
        with contextlib.ExitStack() as ending:
            ending.callback(self._uses.clean_up)
            ending.callback(outcomes.close)
            for outcome in outcomes:
                if self._is_stopping or self._saves.look(thoroughly=True):
                    raise _Abandoned  # The outcome may be that of the code before the save.
                yield outcome

    def _find_ops(self) -> None:
        self._uses.forget(CATALOG)
        for folder in (Path.cwd(), *Path.cwd().parents):
            file = str(folder / "pyproject.toml")
            self._uses.add(CATALOG, LoggedUse.READ, file, stamp_of(file))
        plan = self._plan(self._run_jobs)
        self._saves.outputs |= set(map(real_path, [plan.settings.bundles, *plan.outputs]))
        self._saves.watch(plan.folders)
        ops = {op.ref.label: op for op in plan.catalog.ops}
        for label in self._ops.keys() | ops.keys():
            if plan.settings != self._settings or self._ops.get(label) != ops.get(label):
                self._results.pop(label, None)
            if label not in self._results:
                self._uses.forget(label)
        self._ops, self._settings, self._unfinished = ops, plan.settings, {}
        self._broken = list(map(result_of_broken, plan.catalog.broken))
        self.error, self._is_current = "", True
        for result in self._broken:
            self._listener.checked(result)

    def _replay_last_failures(self) -> None:
        """An op that fails again needs no search. One that does not is searched, reached or not."""
        settings = self._settings
        assert settings is not None
        jobs = []
        for label, failed in reversed(self._last_failed.items()):
            # The replay of a hang that no save has reached would only hold up the other ops.
            kept = self._results.get(label)
            is_settled = kept and all(failure.lost_process for failure in kept.failures)
            if label in self._ops and not is_settled:
                jobs += last_failure.replays_of(self._ops[label], failed, settings)
        left, outcomes = list(jobs), dict[last_failure.LastFailureJob, DtypeResult]()
        for job, outcome in self._run_jobs(
            last_failure.replay,
            jobs,
            workers=settings.jobs,
            stall_s=settings.timeout,
            gpus=settings.cards,
            cards_of=lambda job: job.search.cards,
            most_on_cards=settings.most_on_cards,
            wanted=lambda job: job in left,
        ):
            if job not in left:
                continue
            left.remove(job)
            if not isinstance(outcome, Lost):  # Otherwise the search says what is wrong.
                outcomes[job] = outcome
            if job in outcomes and outcome.failures:
                left[:] = [other for other in left if other.ref != job.ref]
                self._fails_again(job, outcome)
            elif all(other.ref != job.ref for other in left):
                own = [outcomes[other] for other in outcomes if other.ref == job.ref]
                self._fails_no_more(job.ref.label, own)
            if not left:
                break

    def _fails_again(self, job: last_failure.LastFailureJob, outcome: DtypeResult) -> None:
        label, op = job.ref.label, self._ops[job.ref.label]
        result = OpResult(job.ref.name, label, op.file, [outcome], op.tolerances, op.guarantees)
        if job.search.settings.is_paired and not job.search.cards:
            # The GPU may overrule the emulator, and only a search asks it.
            self._listener.failing(label, outcome.failures[0])
            return
        self._results.setdefault(label, result)
        self._failing.add(label)
        self._listener.checked(result)

    def _fails_no_more(self, label: str, outcomes: Sequence[DtypeResult]) -> None:
        self._results.pop(label, None)
        if label in self._failing:
            is_fixed = last_failure.are_all_fixed(self._last_failed[label], outcomes)
            self._listener.replayed(label, is_fixed=is_fixed)

    def _search(self, first: set[str]) -> None:
        assert self._settings is not None
        labels = self._waiting()
        labels.sort(key=lambda label: (label not in self._failing, label not in first))
        # One failure is enough to work on, and the search after its fix finds the next.
        settings = replace(self._settings, goes_on=False)
        check = CheckRun([self._ops[label] for label in labels], settings, fails_fast=True)
        announced = set()

        def run_jobs(*arguments: Any, on_progress: Callable[..., None], **options: Any) -> Any:
            def hear(job: CheckJob, beat: Heartbeat | pool.Restarted) -> None:
                on_progress(job, beat)
                so_far = beat.so_far if isinstance(beat, Heartbeat) else None
                if so_far and so_far.failures and job.ref not in announced:
                    announced.add(job.ref)
                    self._listener.failing(job.ref.label, so_far.failures[0])

            return self._run_jobs(*arguments, on_progress=hear, **options)

        try:
            with self._listener.progress(len(check.parts)) as bar:
                check.run(bar.update, self._keep, run_jobs=run_jobs)
        finally:
            self._unfinished = {result.label: result for result in check.results}
            for result in check.results:
                if result.label not in self._results:
                    self._remember_failures(result)

    def _keep(self, result: OpResult) -> None:
        self._results[result.label] = result
        self._failing.discard(result.label)
        self._remember_failures(result)
        self._listener.checked(self._with_doubts(result))

    def _remember_failures(self, result: OpResult) -> None:
        if result.failures:
            self._last_failed.pop(result.label, None)  # The latest goes last.
            self._last_failed[result.label] = result
            self._failing.add(result.label)
