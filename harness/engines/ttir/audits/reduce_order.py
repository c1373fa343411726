"""A `tl.reduce` whose result depends on the order of its operands.

A GPU combines by butterfly shuffles, so the function must commute and associate. The reduction is
repeated in another order, and results that differ are marked: those of padding are never used.
"""

from collections.abc import Sequence
from typing import Final

import ml_dtypes
import numpy as np

from kernelgauge.engines.core.numerics import F32, F64, widen
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import ORDER_MARK, Effect, Frame
from kernelgauge.engines.ttir.ops.reductions import aligned, in_a_butterfly, in_a_tree
from kernelgauge.engines.ttir.planner import Planner
from kernelgauge.engines.ttir.values import unmark, with_mark
from kernelgauge.model.errors import Unsupported

_ON_BITS: Final = ("bitcast", "inline_asm", "extern_elementwise", "truncf", "fp_to_fp")


def has_own_combiner(op: Operation) -> bool:
    """Whether the user wrote the combiner. Triton's own have the line of the reduction."""
    return op.name == "tt.reduce" and any(
        inner.source not in (None, op.source) for inner in op.walk()
    )


def _differ(first: np.ndarray, second: np.ndarray, operand: np.ndarray, axis: int) -> np.ndarray:
    """Floats may differ in the lower half of their digits, as sums in two orders do."""
    if operand.dtype.kind in "ib":
        return first != second
    a, b = widen(first), widen(second)
    size = np.abs(a) + np.nan_to_num(np.abs(widen(operand)), nan=0, posinf=0).max(axis)
    near = np.abs(a - b) <= size * float(ml_dtypes.finfo(operand.dtype).eps) ** 0.5
    return np.where(np.isfinite(a) & np.isfinite(b), ~near, False)


def audit(op: Operation, planner: Planner) -> Effect:
    axis = op.attributes["axis"] + 1
    length = op.operands[0].type.shape[axis - 1]
    sources, results = planner.slots_of(op.operands), planner.slots_of(op.results)
    widens = not any(inner.name.endswith(_ON_BITS) for inner in op.walk())
    try:
        combiner = planner.combiner(op)
    except Unsupported:  # the reduction itself says so, if it is reached
        return lambda frame: None

    def differences(xs: Sequence[np.ndarray], ours: Sequence[np.ndarray]) -> list[np.ndarray]:
        theirs = in_a_butterfly(combiner, ours, axis)
        pairs = zip(in_a_tree(combiner, ours, axis), theirs, xs, strict=True)
        return [_differ(first, second, x, axis) for first, second, x in pairs]

    def check(frame: Frame) -> None:
        if not frame.machine.options.audits:
            return
        xs = aligned([unmark(frame.slots[at])[0] for at in sources], axis, length)
        # In float64 where that can be, since a cancellation may amplify the rounding.
        wide = [x.astype(F64) if widens and x.dtype == F32 else x for x in xs]
        for at, wrong in zip(results, differences(xs, wide), strict=True):
            if wrong.any():
                value, mark = unmark(frame.slots[at])
                code = wrong * frame.machine.mark_code(op, ORDER_MARK)
                marks = code if mark is None else np.where(mark != 0, mark, code)
                frame.slots[at] = with_mark(value, marks)

    return check
