"""Make one result of a GPU's search and the emulator's, for one op in one dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from kernelgauge.check.results import DtypeResult, Review
from kernelgauge.check.summaries import CaseSummary, OpenObligations, ReplaySummary, WorkloadSummary
from kernelgauge.model.findings import EngineKind, Kind
from kernelgauge.model.status import Failure

_BY_REVIEW: Final = {
    Review.FAILS: "the GPU fails this case too",
    Review.PASSES: "the two disagree: the GPU passes this case",
    Review.CANNOT_SHOW: "a run on the GPU need not show such a fault",
}


def _kind_and_subject(failure: Failure) -> tuple[Kind, str]:
    return failure.finding.kind, failure.finding.subject


def _are_alike(on_card: Failure, emulated: Failure) -> bool:
    """Stray accesses always match, since a guard band cannot name the kernel's argument."""
    if on_card.finding.kind is emulated.finding.kind is Kind.OUT_OF_BOUNDS:
        return True
    return _kind_and_subject(on_card) == _kind_and_subject(emulated)


def _is_on_the_card(emulated: Failure, card: DtypeResult) -> bool:
    return any(_are_alike(failure, emulated) for failure in card.failures)


def needing_review(card: DtypeResult, emulated: DtypeResult) -> list[Failure]:
    """The emulator's failures that the GPU's own search has not confirmed."""
    return [failure for failure in emulated.failures if not _is_on_the_card(failure, card)]


def disagreement(failure: Failure) -> Failure:
    """The warning for a failure in the emulator that the GPU has overruled."""
    message = (
        f"the emulator and the GPU disagree: only the emulator "
        f"reports {failure.finding.kind}: {failure.finding.message}"
    )
    finding = replace(failure.finding, message=message)
    return replace(failure, finding=finding, recipe="", disagreement=True)


def without_reproduced(result: DtypeResult, others: Sequence[DtypeResult]) -> DtypeResult:
    """A `kg.known` is not stale while its fault shows on any engine."""
    reproduced = {reason for other in others for reason in other.reproduced}
    failures = [
        failure
        for failure in result.failures
        if not (failure.finding.kind is Kind.STALE_KNOWN and failure.finding.subject in reproduced)
    ]
    return replace(result, failures=failures)


def merged(
    card: DtypeResult, emulated: DtypeResult, reviews: Mapping[Failure, Review]
) -> DtypeResult:
    """The result is the GPU's, with what only the emulator can tell added to it."""
    notes = [*card.notes, *emulated.notes]
    if not emulated.obligations.is_unfinished:
        for gap in emulated.obligations.gaps:
            if gap not in card.obligations.gaps:
                notes.append(f"the GPU alone ran some cases: {gap}")
    known = {failure.known: failure for failure in [*card.known, *emulated.known]}
    guarantees = {
        name: card.guarantees.get(name, True) and emulated.guarantees.get(name, True)
        for name in (*card.guarantees, *emulated.guarantees)
    }
    return replace(
        card,
        failures=_failures(card, emulated, reviews),
        obligations=_obligations(card, emulated),
        known=list(known.values()),
        warnings=[*card.warnings, *emulated.warnings],
        notes=list(dict.fromkeys(notes)),
        lost_process=card.lost_process or emulated.lost_process,
        seconds=card.seconds + emulated.seconds,
        replay=_replay(card, emulated),
        searched=_searched(card.searched, emulated.searched),
        code=emulated.code,
        guarantees=guarantees,
        workloads=_workloads(card, emulated),
        limits=emulated.limits,
    )


def _met_by_the_emulator(card: DtypeResult, emulated: DtypeResult) -> list[str]:
    """The topics of the GPU's obligations for which the emulator has enough evidence."""
    in_the_emulator = emulated.obligations.by_topic
    return [topic for topic in card.obligations.by_topic if in_the_emulator.get(topic) == []]


def _obligations(card: DtypeResult, emulated: DtypeResult) -> OpenObligations:
    """The GPU's obligations stay open, except for those that the emulator may meet and has met."""
    met: set[str] = set()
    for topic in _met_by_the_emulator(card, emulated):
        met.update(card.obligations.by_topic[topic])
    sentences = [sentence for sentence in card.unchecked if sentence not in met]
    if emulated.obligations.is_unfinished:
        sentences += [f"in the emulator, {sentence}" for sentence in emulated.unchecked]
    else:
        sentences += emulated.limits.unchecked  # The GPU does not look for size limits.
    return replace(card.obligations, sentences=sentences)


def _workloads(card: DtypeResult, emulated: DtypeResult) -> WorkloadSummary:
    met, on_card = _met_by_the_emulator(card, emulated), card.workloads
    left = [(label, why) for label, why in on_card.not_judged if f"workload {label}" not in met]
    judged = on_card.judged + len(on_card.not_judged) - len(left)
    return replace(on_card, judged=judged, not_judged=left)


def _replay(card: DtypeResult, emulated: DtypeResult) -> ReplaySummary:
    """A finding is cleared once both engines pass its case, or the emulator cannot run it."""
    cleared = card.replay.cleared
    if not emulated.obligations.gaps:
        cleared = [recipe for recipe in cleared if recipe in emulated.replay.cleared]
    return ReplaySummary(
        count=card.replay.count + emulated.replay.count,
        fails_again=card.replay.fails_again or emulated.replay.fails_again,
        cleared=cleared,
    )


def _failures(
    card: DtypeResult, emulated: DtypeResult, reviews: Mapping[Failure, Review]
) -> list[Failure]:
    """Of a fault that both show, the emulator's failure is kept: a laptop can replay that."""
    failures = []
    for failure in emulated.failures:
        review = reviews.get(failure, Review.CANNOT_TELL)
        other = (
            "the GPU shows it too" if _is_on_the_card(failure, card) else _BY_REVIEW.get(review, "")
        )
        found = "; ".join(filter(None, ["in the emulator", other]))
        failures.append(replace(failure, found=found, disagreement=review is Review.PASSES))
    emulator_passed = not (emulated.failures or emulated.unchecked)
    for failure in card.failures:
        if any(_are_alike(failure, other) for other in emulated.failures):
            continue
        is_about_values = failure.finding.kind in (Kind.MISMATCH, Kind.GRADIENT)
        if emulator_passed and not (is_about_values or failure.finding.needs_sanitizer):
            failure = replace(failure, disagreement=True)
        found = "on the GPU"
        if failure.disagreement:
            found += "; the two disagree: the emulator does not show it"
        elif emulated.failures:
            found += f"; it may follow from the emulator's {emulated.failures[0].finding.kind}"
        failures.append(replace(failure, found=found, engine=EngineKind.GPU))
    return failures


def _searched(card: CaseSummary, emulated: CaseSummary) -> CaseSummary:
    """Each output is described as the exact run judged it, or else as the GPU's cases did."""
    exact = {name: coverage for name, coverage in emulated.outputs.items() if coverage.exact}
    return replace(
        card,
        cuda_archs=emulated.cuda_archs,
        also_emulated=emulated.count,
        margin=max(card.margin, emulated.margin),
        outputs={**emulated.outputs, **card.outputs, **exact},
    )
