"""How a mark on some elements of an operand carries over to the results."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Final

import numpy as np

from kernelgauge.engines.ttir.ir import Value
from kernelgauge.engines.ttir.steps import Step
from kernelgauge.engines.ttir.values import rank, spread_tile, unmark, with_mark

_KEEP_FINITE: Final = ("tt.splat", "tt.broadcast", "tt.expand_dims", "arith.extf")

Marks = Sequence[np.ndarray]
Rule = Callable[[Step, Sequence[Any], Marks], Any]
"""From the operands and their marks: one mark for all results, or a tuple with one for each."""


def _elementwise(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    return reduce(np.maximum, marks)


def _moved(step: Step, values: Sequence[Any], marks: Marks) -> Any:
    return step.function(*marks)


def _selected(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    index = (..., *(None,) * (marks[1].ndim - marks[0].ndim))
    return np.maximum(np.where(values[0][index], marks[1], marks[2]), marks[0][index])


def _absorbed_by(constant: int) -> Rule:
    """An unmarked operand that equals `constant` decides the result, so the result is unmarked."""

    def rule(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
        a, b = (
            (mark == 0) & (x == np.array(constant).astype(x.dtype))
            for x, mark in zip(values, marks, strict=True)
        )
        return np.where(a | b, 0, np.maximum(*marks))

    return rule


def _is_finite(value: Value) -> bool:
    """Whether a float is a converted integer, and so finite whatever that integer is."""
    op = value.op
    while op is not None and op.name in _KEEP_FINITE:
        op = op.operands[0].op
    if op is None or op.name not in ("arith.sitofp", "arith.uitofp"):
        return False
    return op.results[0].type.element in ("bf16", "f32", "f64")


def _float_product(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    """A zero discards the other factor only if that cannot be infinite or NaN."""
    mark = np.maximum(*marks)
    for factor, other in ((0, 1), (1, 0)):
        if _is_finite(step.op.operands[factor]):
            mark = np.where((marks[other] == 0) & (values[other] == 0), 0, mark)
    return mark


def _reduced(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    return reduce(np.maximum, marks).max(step.op.attributes["axis"] + 1)


def _scanned(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    axis = step.op.attributes["axis"] + 1
    flipped = axis if step.op.attributes["reverse"] else ()
    return np.flip(
        np.maximum.accumulate(np.flip(reduce(np.maximum, marks), flipped), axis), flipped
    )


def _multiplied(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    a, b, total, *scales = marks
    rows, columns = a.max(-1, keepdims=True), b.max(-2, keepdims=True)
    if scales and step.op.attributes["operandSegmentSizes"][3]:
        rows = np.maximum(rows, scales.pop(0).max(-1, keepdims=True))
    if scales:
        columns = np.maximum(columns, scales[0].max(-1, keepdims=True).swapaxes(-1, -2))
    return np.maximum(np.maximum(rows, columns), total)


def _gathered(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    return np.maximum(step.function(marks[0], values[1]), marks[1])


def _counted(step: Step, values: Sequence[Any], marks: Marks) -> np.ndarray:
    mark = marks[0] if len(marks) == 1 else np.maximum(marks[0] * values[1], marks[1])
    return spread_tile(mark, step.op.operands[0].type.shape).max(-1, keepdims=True)


_MOVES: Final = "splat unsplat expand_dims trans reshape cat join split"
_RULES: Final[dict[str, Rule]] = {
    **{f"tt.{name}": _moved for name in _MOVES.split()},
    "arith.select": _selected,
    "arith.andi": _absorbed_by(0),
    "arith.muli": _absorbed_by(0),
    "arith.mulf": _float_product,
    "arith.ori": _absorbed_by(-1),
    "tt.reduce": _reduced,
    "tt.scan": _scanned,
    "tt.dot": _multiplied,
    "tt.dot_scaled": _multiplied,
    "tt.gather": _gathered,
    "tt.histogram": _counted,
}


def apply_marked(step: Step, slots: list[Any]) -> None:
    """Run a step whose operands may be marked."""
    values, marks = zip(*(unmark(slots[at]) for at in step.reads), strict=True)
    results = step.function(*values)
    carried = None
    if any(mark is not None for mark in marks):
        filled = [
            np.zeros((1,) * rank(value), np.int64) if mark is None else mark
            for value, mark in zip(values, marks, strict=True)
        ]
        carried = _RULES.get(step.op.name, _elementwise)(step, values, filled)
    for index, at in enumerate(step.writes):
        result = results[index] if len(step.writes) > 1 else results
        slots[at] = with_mark(result, carried[index] if isinstance(carried, tuple) else carried)
