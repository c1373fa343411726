"""Turn what `bench` finds into the notes of a run file, by the triage that `check` uses."""

from collections.abc import Iterable, Mapping

from kernelgauge.bench.plan import FINDING, INFO, KNOWN, Cell, Emit
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op
from kernelgauge.model.options import Known
from kernelgauge.trial.triage import Triage, triage
from kernelgauge.trial.workloads.dry_runs import trial_at


def triage_at(op: Op, cell: Cell, findings: Iterable[Finding]) -> Triage:
    return triage(op, trial_at(cell.case(op), findings))


def note_known(cell: Cell, known: Mapping[Known, Finding], emit: Emit) -> None:
    for rule, finding in known.items():
        emit(cell.note(INFO, f"known {finding.kind}: {rule.reason}", KNOWN))


def note_findings(
    op: Op, cell: Cell, findings: Iterable[Finding], emit: Emit, *, prefix: str = "", arch: str = ""
) -> bool:
    """Emit a note for each finding at the cell's workload, and return whether any is new."""
    verdict = triage_at(op, cell, findings)
    note_known(cell, verdict.known, emit)
    for finding in verdict.new:
        kind: str = finding.kind
        if arch:
            kind = " ".join(filter(None, [finding.kind, finding.subject, arch]))
        emit(cell.note(FINDING, prefix + finding.message, kind))
    return bool(verdict.new)
