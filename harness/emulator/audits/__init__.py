"""Checks of what a kernel promises the compiler. Each runs right after the operation concerned."""

from kernelgauge.emulator.audits import division, hints, reduce_order
from kernelgauge.emulator.planner import EffectBuilder
from kernelgauge.ttir import Operation

EFFECTS: dict[str, EffectBuilder] = {"llvm.intr.assume": hints.assumption}

# Hints come last, since they are not held to the elements that another audit has marked.
_AUDITS = (
    (division.may_divide_by_zero, division.audit),
    (reduce_order.has_own_combiner, reduce_order.audit),
    (hints.has_hints, hints.audit),
)


def audits_of(op: Operation) -> list[EffectBuilder]:
    return [audit for applies, audit in _AUDITS if applies(op)]
