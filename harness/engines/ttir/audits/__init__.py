"""Checks of what a kernel promises the compiler. Each runs right after the operation concerned."""

from kernelgauge.engines.ttir.audits import division, hints, reduce_order
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.planner import EffectBuilder

EFFECTS: dict[str, EffectBuilder] = {"llvm.intr.assume": hints.assumption}

# Hints are checked last, so that they can skip the elements that another audit has marked.
_AUDITS = (
    (division.may_divide_by_zero, division.audit),
    (reduce_order.has_own_combiner, reduce_order.audit),
    (hints.has_hints, hints.audit),
)


def audits_of(op: Operation) -> list[EffectBuilder]:
    return [audit for applies, audit in _AUDITS if applies(op)]
