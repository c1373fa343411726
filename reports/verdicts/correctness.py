"""The history of correctness: findings that are new, standing or fixed, and creeping margins."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

from kernelgauge.reports.store.schema import CheckRecord, FindingRecord, Note, Run
from kernelgauge.reports.verdicts.outcome import Onset, TrackedFinding

# A fixed finding is reported for this many runs.
FIXED_FOR = 7
# A margin creeps if its last runs are all past half the allowance and well above the early ones.
CREEP_RUNS, CREEP_FLOOR, CREEP_FACTOR = 3, 0.5, 1.3
EARLY_RUNS, CREEP_WINDOW = 10, 90

Findings = Mapping[tuple[str, ...], FindingRecord]  # keyed by the fields that identify a fault


def findings_of(check: CheckRecord) -> Findings | None:
    """The check's findings, or None if it neither passed nor found anything."""
    findings = check.findings
    if check.status == "failed" and all(finding.known for finding in findings):
        findings = (*findings, FindingRecord(kind="failed", message="the check failed"))
    if not findings and check.status not in ("passed", "known"):
        return None
    if check.status == "known":
        findings = tuple(
            replace(finding, known=finding.known or "declared") for finding in findings
        )
    by_identity: dict[tuple[str, ...], FindingRecord] = {}
    for finding in findings:
        identity = (finding.kind, finding.subject, finding.dtype, finding.known)
        by_identity[identity] = replace(finding, dtype=finding.dtype or check.dtype)
    return by_identity


def findings_in(notes: Sequence[Note]) -> Findings:
    return {
        (note.kind, note.workload, note.dtype): FindingRecord(
            kind=note.kind or "benchmark",
            message=note.message,
            dtype=note.dtype,
            case=note.workload,
        )
        for note in notes
        if note.level == "finding"
    }


def cleared_in(checks: Sequence[CheckRecord]) -> set[str]:
    """The recipes of the findings whose own cases have passed since the op last failed."""
    since = itertools.takewhile(lambda check: check.status != "failed", reversed(checks))
    return {recipe for check in since for recipe in check.cleared}


def judge_findings(
    op: str,
    hardware: str,
    runs: Sequence[Run],
    states: Sequence[Findings | None],
    cleared: Collection[str] = (),
) -> Iterator[TrackedFinding]:
    """A finding that has a recipe is fixed only if that is among the `cleared` ones."""
    last = states[-1]
    if last is None:
        return
    known = [(run, state) for run, state in zip(runs, states, strict=True) if state is not None]
    for identity, finding in last.items():
        clean = next((i for i in reversed(range(len(known))) if identity not in known[i][1]), None)
        onset = None if clean is None else Onset.between(known[clean][0], known[clean + 1][0])
        new = len(known) == 1 or clean == len(known) - 2
        if finding.known:
            state = "known"
        else:
            state = "new" if new else "standing"
        yield TrackedFinding(op, hardware, state, finding, onset)
    if any(not finding.known for finding in last.values()):
        return  # one fault can hide another
    for index in reversed(range(max(len(known) - 1 - FIXED_FOR, 0), len(known) - 1)):
        kinds = {finding.kind for finding in last.values()}
        if gone := [finding for finding in known[index][1].values() if finding.kind not in kinds]:
            onset = Onset.between(known[index][0], known[index + 1][0])
            for finding in gone:
                if not finding.recipe or finding.recipe in cleared:
                    yield TrackedFinding(op, hardware, "fixed", finding, onset)
            return


def creep_of(checks: Sequence[CheckRecord]) -> float | None:
    """What the margin used to be, if it has crept toward the allowance."""
    if checks[-1].status != "passed":
        return None
    passes = [check for check in checks[-CREEP_WINDOW:] if check.status == "passed"]
    margins = [check.margin for check in passes if check.margin is not None]
    early, late = margins[:-CREEP_RUNS][:EARLY_RUNS], margins[-CREEP_RUNS:]
    if early and min(late) >= max(CREEP_FLOOR, CREEP_FACTOR * median(early), *early):
        return median(early)
    return None
