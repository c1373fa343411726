"""Checks of what a kernel promises the compiler. Each runs right after the operation concerned."""

from kernelgauge.emulator.audits import hints, reduce_order
from kernelgauge.emulator.planner import EffectBuilder
from kernelgauge.ttir import Operation

EFFECTS: dict[str, EffectBuilder] = {"llvm.intr.assume": hints.assumption}


def audit_of(op: Operation) -> EffectBuilder | None:
    if hints.has_hints(op):
        return hints.audit
    return reduce_order.audit if reduce_order.has_own_combiner(op) else None
