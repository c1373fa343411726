"""Make one result of a GPU's search and the emulator's, for one op in one dtype."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from kernelgauge.check.results import DtypeResult, OutputCoverage, Review
from kernelgauge.model.findings import Engine, Kind
from kernelgauge.model.status import Failure

_BY_REVIEW: Final = {
    Review.FAILS: "the GPU fails this case too",
    Review.PASSES: "the two disagree: the GPU passes this case",
    Review.CANNOT_SHOW: "a run on the GPU need not show such a fault",
}


def _what(failure: Failure) -> tuple[Kind, str]:
    return failure.finding.kind, failure.finding.subject


def _are_alike(on_card: Failure, emulated: Failure) -> bool:
    """A guard band shows a stray access without the argument's name, as the emulator has it."""
    if on_card.finding.kind is emulated.finding.kind is Kind.OUT_OF_BOUNDS:
        return True
    return _what(on_card) == _what(emulated)


def _is_on_the_card(emulated: Failure, card: DtypeResult) -> bool:
    return any(_are_alike(failure, emulated) for failure in card.failures)


def needing_review(card: DtypeResult, emulated: DtypeResult) -> list[Failure]:
    """The emulator's failures that the GPU's own search has not borne out."""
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
    """The GPU's own obligations stand, but for those that either engine may meet."""
    met = [topic for topic in card.for_either_engine if emulated.for_either_engine.get(topic) == []]
    met_by_emulator = {sentence for topic in met for sentence in card.for_either_engine[topic]}
    unchecked = [sentence for sentence in card.unchecked if sentence not in met_by_emulator]
    notes = [*card.notes, *emulated.notes]
    if emulated.is_unfinished:
        unchecked += [f"in the emulator, {sentence}" for sentence in emulated.unchecked]
    else:
        unchecked += emulated.unchecked_limits  # The GPU does not look for those.
        notes += [
            f"the GPU alone ran some cases: {gap}" for gap in emulated.gaps if gap not in card.gaps
        ]
    left = [
        (label, reasons) for label, reasons in card.workloads_left if f"workload {label}" not in met
    ]
    known = {failure.known: failure for failure in [*card.known, *emulated.known]}
    names = {**card.guarantees, **emulated.guarantees}
    return replace(
        card,
        emulated_cases=emulated.cases,
        margin=max(card.margin, emulated.margin),
        failures=_failures(card, emulated, reviews),
        known=list(known.values()),
        unchecked=unchecked,
        workloads_left=left,
        workloads_judged=card.workloads_judged + len(card.workloads_left) - len(left),
        notes=list(dict.fromkeys(notes)),
        warnings=[*card.warnings, *emulated.warnings],
        outputs=_outputs(card, emulated),
        lines=emulated.lines,
        limits=emulated.limits,
        branches=emulated.branches,
        call_lines=emulated.call_lines,
        lines_reached=emulated.lines_reached,
        guarantees={
            name: card.guarantees.get(name, True) and emulated.guarantees.get(name, True)
            for name in names
        },
        replayed=card.replayed + emulated.replayed,
        cleared=[each for each in card.cleared if emulated.gaps or each in emulated.cleared],
        fails_again=card.fails_again or emulated.fails_again,
        lost_process=card.lost_process or emulated.lost_process,
        seconds=card.seconds + emulated.seconds,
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
        failures.append(replace(failure, found=found, engine=Engine.GPU))
    return failures


def _outputs(card: DtypeResult, emulated: DtypeResult) -> dict[str, OutputCoverage]:
    """Each output as the exact run judged it, or else as the GPU's cases did."""
    exact = {name: coverage for name, coverage in emulated.outputs.items() if coverage.exact}
    return {**emulated.outputs, **card.outputs, **exact}
