"""The jobs that check one op in one dtype, in their order, and the results that they come to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from kernelgauge.check.jobs import merging
from kernelgauge.check.jobs.job import CheckJob, CheckTask
from kernelgauge.check.results import DtypeResult, Review
from kernelgauge.model.findings import EngineKind, Kind
from kernelgauge.model.status import Failure
from kernelgauge.workers.isolation import Lost

_NATIVE_CODE: Final = (
    "it runs device code that is neither Triton's nor torch's, and that the emulator cannot run"
)


def _with_bundles(failures: Iterable[Failure]) -> Iterator[tuple[Failure, bytes]]:
    """A failure whose bundle is missing cannot be reviewed, and stands as it is."""
    for failure in failures:
        if failure.bundle and Path(failure.bundle).is_file():
            yield failure, Path(failure.bundle).read_bytes()


def _unfinished(result: DtypeResult, sentences: list[str]) -> DtypeResult:
    obligations = replace(result.obligations, sentences=sentences, is_unfinished=True)
    return replace(result, obligations=obligations)


class Searches:
    """Searches that each give a result of their own, as they do with no GPU."""

    def __init__(self, searches: Sequence[CheckJob]) -> None:
        self.searches = list(searches)  # all that are planned, whether or not they have begun
        self.so_far: dict[CheckJob, DtypeResult] = {}
        self.done: dict[CheckJob, DtypeResult] = {}

    def first_jobs(self) -> list[CheckJob]:
        return self.searches

    def jobs_after(self, job: CheckJob, outcome: Any) -> list[CheckJob]:
        self.done[job] = self._after_loss(job, outcome) if isinstance(outcome, Lost) else outcome
        return []

    @property
    def has_lost_a_process(self) -> bool:
        """Whether a search ended in a crash or a timeout, which each further one might repeat."""
        return any(result.lost_process for result in self.done.values())

    def results(self, why_unfinished: str) -> list[DtypeResult]:
        return [self._result(job, why_unfinished) for job in self.searches]

    def _result(self, job: CheckJob, why_unfinished: str) -> DtypeResult:
        if job in self.done:
            return self.done[job]
        result = self.so_far.get(job, job.empty_result())
        sentence = f"{result.label} was not finished {why_unfinished}"
        return _unfinished(result, [*result.unchecked, sentence])

    def _after_loss(self, job: CheckJob, lost: Lost) -> DtypeResult:
        """The result of a job whose worker died, where starting again gave no finding."""
        result = replace(self.so_far.get(job, job.empty_result()), lost_process=True)
        if lost.kind is Kind.EXCEPTION:
            return replace(result, error=lost.message)
        if lost.out_of_memory:
            return _unfinished(result, [f"out of memory: {lost.message}"])
        if lost.key is None:
            message = f"outside the kernel, in the builder, reference or dry run: {lost.reason}"
            return _unfinished(result, [message])
        engine = EngineKind.GPU if job.cards else EngineKind.EMULATOR
        failure = Failure(lost.finding, job.dtype, engine=engine, lost_process=True)
        return replace(result, failures=[*result.failures, failure])


class BothEngines(Searches):
    """A search on a GPU, one in the emulator as that GPU, and those as the op's further GPUs.

    1. A scout on the GPU looks for native code, which must not be given host addresses.
    2. With none, or if a second scout finds it to be CUDA C++ that the emulator can build and run,
       all the searches run side by side.
    3. The GPU reviews each failure of the emulator's that its own search has not found.
    4. If the op turns out not to suit the emulator, the GPU searches alone, and the emulator
       mirrors its Triton launches.
    """

    def __init__(self, card: CheckJob, emulated: CheckJob, further: Sequence[CheckJob]) -> None:
        super().__init__([emulated, card, *further])
        self._card, self._emulated, self._further = card, emulated, further
        self._reviews: dict[Failure, Review] | None = None  # None until they are known
        self._not_emulated = ""  # why, as a clause
        self._emulates_extension = False
        self._warnings: list[Failure] = []

    def first_jobs(self) -> list[CheckJob]:
        return [replace(self._card, task=CheckTask.SCOUT)]

    def jobs_after(self, job: CheckJob, outcome: Any) -> list[CheckJob]:
        if job.task is CheckTask.SCOUT:
            scout = replace(self._emulated, task=CheckTask.SCOUT_EXTENSION)
            return [scout] if outcome is True else self.searches
        if job.task is CheckTask.SCOUT_EXTENSION:
            self._emulates_extension = outcome is True
            return self.searches if outcome is True else self._on_the_gpu_alone(_NATIVE_CODE)
        if job.task is CheckTask.REVIEW:
            reviews = [] if isinstance(outcome, Lost) else outcome
            return self._after_review(dict(zip(dict(job.failures), reviews, strict=False)))
        super().jobs_after(job, outcome)
        is_one_of_the_pair = job in (self._card, self._emulated) and not self._not_emulated
        if not (is_one_of_the_pair and self._card in self.done and self._emulated in self.done):
            return []
        card, emulated = self.done[self._card], self.done[self._emulated]
        if emulated.error and not card.error:
            return self._on_the_gpu_alone(f"with no GPU, {emulated.error}")
        if emulated.obligations.gaps and not (emulated.cases or emulated.failures):
            return self._on_the_gpu_alone(emulated.obligations.gaps[0])
        if failures := tuple(_with_bundles(merging.needing_review(card, emulated))):
            review = replace(self._card, task=CheckTask.REVIEW, failures=failures)
            return [replace(review, emulates_extension=self._emulates_extension)]
        return self._after_review({})

    def _after_review(self, reviews: dict[Failure, Review]) -> list[CheckJob]:
        """A failure that the GPU has not refuted stands, whatever became of the others."""
        self._reviews, emulated = reviews, self.done[self._emulated]
        overruled = [each for each, review in reviews.items() if review is Review.OVERRULES]
        native = [each for each, review in reviews.items() if review is Review.RUNS_NATIVE_CODE]
        standing = [each for each in emulated.failures if each not in (*overruled, *native)]
        self._warnings = list(map(merging.disagreement, overruled))
        self.done[self._emulated] = replace(emulated, failures=standing)
        if not (overruled or native) or any(each.bundle for each in standing):
            return []
        return self._on_the_gpu_alone(
            _NATIVE_CODE if native else "the emulator disagrees with the GPU"
        )

    def _on_the_gpu_alone(self, reason: str) -> list[CheckJob]:
        self._not_emulated, self.searches = reason, [self._card]
        if self._card in self.done and self.done[self._card].failures:
            return []
        self._card = replace(self._card, settings=replace(self._card.settings, is_paired=False))
        self.searches = [self._card]
        return self.searches

    @property
    def has_lost_a_process(self) -> bool:
        """The emulator's loss counts only once the GPU has not overruled it."""
        is_settled = self._reviews is not None and not self._not_emulated
        jobs = [self._card, self._emulated] if is_settled else [self._card]
        return any(job in self.done and self.done[job].lost_process for job in jobs)

    def results(self, why_unfinished: str) -> list[DtypeResult]:
        card = self._result(self._card, why_unfinished)
        if self._not_emulated:
            note = f"it could not be emulated as a whole: {self._not_emulated}"
            warnings = [*card.warnings, *self._warnings]
            return [replace(card, notes=[note, *card.notes], warnings=warnings)]
        emulated = self._result(self._emulated, why_unfinished)
        further = [self._result(job, why_unfinished) for job in self._further]
        every = [card, emulated, *further]
        card, emulated, *further = (merging.without_reproduced(each, every) for each in every)
        return [merging.merged(card, emulated, self._reviews or {}), *further]
