"""Confirm that the call that was timed matches a call that was judged correct.

A timing process leaves the choice of configs to the real autotuners, and the fastest config may be
one that skips work. So the process makes one more call, and looks at its launches and its outputs.
Unless both are known from the check, it judges the subject again, with the configs that it timed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgauge import bridge
from kernelgauge.bench.approval import Approval, CallSketch
from kernelgauge.bench.plan import (
    FINDING,
    INFO,
    UNCHECKED,
    BenchSettings,
    Cell,
    Emit,
    Reviewed,
    Verified,
)
from kernelgauge.bench.spot_check import at_workload, platform_of
from kernelgauge.bench.subjects import as_op
from kernelgauge.model.op import Op
from kernelgauge.reports.store.schema import KERNEL
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.obligations import listed


@dataclass(frozen=True)
class LastCall:
    """One more call of a subject, in the state that its timing has left."""

    call: CallSketch
    picks: Sequence[bridge.Pick]


def confirm(
    op: Op, verdict: Verified, subject: str, observed: LastCall, settings: BenchSettings, emit: Emit
) -> bool:
    """Whether the subject's time may be published."""
    cell, call, approval = verdict.cell, observed.call, verdict.approvals[subject]
    if approval.covers(call):
        return True
    emit(f"judging the configs that {subject} was timed with")
    ledger = Ledger(as_op(op, subject, has_backward=call.has_backward), products=verdict.products)
    platform = replace(platform_of(op, settings.device), pinned=observed.picks)
    spot = at_workload(op, ledger, cell, platform, settings.memory_cap)
    approval = approval.with_trials(spot.trials)

    if spot.findings:
        finding, configs = spot.findings[0], sorted(str(v) for v in call.variants if v.config)
        how = f"as it was tuned ({'; '.join(configs)})" if configs else "in the timing process"
        reason = f"it is wrong {how}: {finding.message}"
        return _refuse(cell, subject, FINDING, reason, finding.kind, emit)
    # If the card's comparisons miss planted errors, the emulator has already approved the subject.
    unchecked = [] if spot.is_blunt else spot.unchecked
    if doubts := unchecked or _doubts(approval, call, is_sliced=spot.is_sliced):
        reason = f"the timed call could not be checked: {doubts[0]}"
        return _refuse(cell, subject, UNCHECKED, reason, "result", emit)
    emit(Reviewed(cell, subject, replace(approval, timed=(*approval.timed, call))))
    return True


def _doubts(approval: Approval, call: CallSketch, *, is_sliced: bool) -> list[str]:
    if unjudged := approval.unjudged(call):
        return [f"no case that was judged runs {unjudged[0]}"]
    checked = approval.checked
    if checked is None or not call.has_inputs_of(checked):
        return []
    # Another config that was judged in full may give another right answer, as with ties.
    if (is_sliced or call.variants == checked.variants) and (names := call.far_from(checked)):
        return [f"at full size, its values of {listed(names)} are far from those of the check"]
    return []


def _refuse(cell: Cell, subject: str, level: str, reason: str, kind: str, emit: Emit) -> bool:
    if subject == KERNEL:
        emit(cell.note(level, f"not timed, as {reason}", kind))
    else:
        emit(cell.note(INFO, f"{subject} was not timed: {reason}", subject))
    emit(Reviewed(cell, subject, None))
    return False
