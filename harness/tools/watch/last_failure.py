"""Run the cases in which an op last failed. That can fail it again, but never pass it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgauge.check.jobs.job import CheckJob
from kernelgauge.check.jobs.planning import parts_of
from kernelgauge.check.results import DtypeResult, OpResult
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.summaries import ReplaySummary
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.findings import EngineKind
from kernelgauge.model.op import OpRef
from kernelgauge.workers import pool
from kernelgauge.workers.catalog import OpSummary
from kernelgauge.workers.modules import import_as_on, load


@dataclass(frozen=True)
class LastFailureJob:
    search: CheckJob  # the one that found the failures
    recipes: tuple[str, ...]

    @property
    def ref(self) -> OpRef:
        return self.search.ref


def replays_of(op: OpSummary, failed: OpResult, settings: CheckSettings) -> list[LastFailureJob]:
    """Each failure goes back to the dtype, the GPU and the engine that it was found with."""
    jobs = []
    for part in parts_of(op, settings):
        for search in part.searches:
            recipes = []
            for result in failed.parts:
                if result.label != search.empty_result().label:
                    continue
                for failure in result.failures:
                    if failure.recipe and (failure.engine is EngineKind.GPU) == bool(search.cards):
                        recipes.append(failure.recipe)
            if recipes:
                jobs.append(LastFailureJob(search, tuple(dict.fromkeys(recipes))))
    return jobs


def are_all_fixed(failed: OpResult, replayed: Sequence[DtypeResult]) -> bool:
    """A failure that could not be replayed, such as one at a workload, is not known to be fixed."""
    cleared = {recipe for result in replayed for recipe in result.replay.cleared}
    return all(failure.recipe in cleared for failure in failed.failures)


def replay(job: LastFailureJob, emit: pool.Emit) -> DtypeResult:
    from kernelgauge.check.cases.runner import CaseRunner
    from kernelgauge.check.failures.earlier import OpenFindings
    from kernelgauge.check.failures.log import FindingLog

    settings = job.search.settings
    import_as_on(settings.gpu)
    op, dtype = load(job.ref), parse_dtype(job.search.dtype)
    earlier = OpenFindings(op, dtype, job.recipes)
    runner = CaseRunner(op, dtype, settings, lambda: emit(None), job.ref)
    log = FindingLog(runner, lambda trial, verdict, _: earlier.note(trial, verdict), lambda: None)
    count = 0
    with runner.platform.host(op):
        for case in earlier.cases:
            count += 1
            if log.record(runner.run(case, runner.effort), shrink=False):
                break
    summary = ReplaySummary(count, bool(log.failures), earlier.cleared)
    return replace(job.search.empty_result(), failures=log.failures, replay=summary)
