"""Reductions and scans. Like a GPU they combine in a tree, and round at each level."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from kernelgauge.engines.core.arrays import common_shape, spread
from kernelgauge.engines.core.numerics import BOOL, F32, F64, round_to, widen
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.ops.table import Function, builds, operand_dtype
from kernelgauge.engines.ttir.values import spread_tile

Combiner = Callable[..., Sequence[np.ndarray]]
"""A region's function of scalars, applied to whole arrays of one shape."""

# Combiners whose result does not depend on the order, so numpy may choose it.
_ORDERLESS: Final[dict[str, np.ufunc]] = {
    "arith.addi": np.add,
    "arith.muli": np.multiply,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
}
_MANY: Final = 1 << 14  # elements


def _sole_operation(op: Operation) -> str:
    """The name of the combiner's operation, if all it does is apply one to its two arguments."""
    block = op.regions[0][0]
    if len(op.operands) == 1 and len(block.operations) == 2 and operand_dtype(op) != BOOL:
        inner, end = block.operations
        if set(inner.operands) == set(block.arguments) and end.operands == inner.results:
            return inner.name
    return ""


def _cut(xs: Sequence[np.ndarray], axis: int, part: slice | int) -> list[np.ndarray]:
    index = (slice(None),) * axis + (part,)
    return [x[index] for x in xs]


def aligned(xs: Sequence[np.ndarray], axis: int, length: int) -> list[np.ndarray]:
    shape = list(common_shape(*(x.shape for x in xs)))
    shape[axis] = length
    return [spread(x, tuple(shape)) for x in xs]


def one_or_all(results: Sequence[np.ndarray]) -> np.ndarray | Sequence[np.ndarray]:
    return results[0] if len(results) == 1 else results


def _fold(ufunc: np.ufunc, x: np.ndarray, axis: int) -> np.ndarray:
    """Combine the two halves until one element is left."""
    before: tuple[Any, ...] = (slice(None),) * axis
    while (half := x.shape[axis] // 2) > 0:
        x = ufunc(x[(*before, slice(half))], x[(*before, slice(half, None))])
    return x[(*before, 0)]


def in_a_tree(combiner: Combiner, xs: Sequence[np.ndarray], axis: int) -> list[np.ndarray]:
    """Combine neighbours first, each element with the one to its right."""
    while xs[0].shape[axis] > 1:
        xs = combiner(*_cut(xs, axis, slice(0, None, 2)), *_cut(xs, axis, slice(1, None, 2)))
    return _cut(xs, axis, 0)


def in_a_butterfly(combiner: Combiner, xs: Sequence[np.ndarray], axis: int) -> list[np.ndarray]:
    """Combine as a warp's last lane does: the farthest first, each with the one to its left."""
    while half := xs[0].shape[axis] // 2:
        xs = combiner(*_cut(xs, axis, slice(half, None)), *_cut(xs, axis, slice(half)))
    return _cut(xs, axis, 0)


def build_reduction(op: Operation, combiner: Combiner) -> Function:
    axis = op.attributes["axis"] + 1
    shape = op.operands[0].type.shape
    length, dtype, name = shape[axis - 1], operand_dtype(op), _sole_operation(op)
    is_last = axis == len(shape)

    def in_any_order(x: np.ndarray) -> np.ndarray:
        (x,) = aligned([x if dtype.kind == "i" else widen(x)], axis, length)
        ufunc = _ORDERLESS[name]
        if ufunc is np.fmax and is_last and x.size >= _MANY:
            # argmax costs half as much, but differs on NaN and on the sign of a zero.
            rows = x.reshape(-1, length)
            peaks = rows[np.arange(len(rows)), rows.argmax(1)].reshape(x.shape[:-1])
            if (np.abs(peaks) > 0).all():
                return round_to(peaks, dtype)
        x = ufunc.reduce(x, axis, x.dtype) if length > 2 else _fold(ufunc, x, axis)
        return round_to(x, dtype)

    def float_sum(x: np.ndarray) -> np.ndarray:
        # numpy sums pairwise only along a contiguous axis; elsewhere it would add in sequence.
        (x,) = aligned([x], axis, length)
        if is_last and length > 2:
            return np.add.reduce(np.ascontiguousarray(x), axis)
        return _fold(np.add, x, axis)

    def general(*operands: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        return one_or_all(in_a_tree(combiner, aligned(operands, axis, length), axis))

    if name in _ORDERLESS:
        return in_any_order
    return float_sum if name == "arith.addf" and dtype in (F32, F64) else general


def _add(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [a + b]


def build_scan(op: Operation, combiner: Combiner) -> Function:
    axis = op.attributes["axis"] + 1
    length, dtype, name = (
        op.operands[0].type.shape[axis - 1],
        operand_dtype(op),
        _sole_operation(op),
    )
    direction = slice(None, None, -1 if op.attributes["reverse"] else 1)
    if name == "arith.addf" and dtype in (F32, F64):
        combiner = _add

    def scan(*operands: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        xs = _cut(aligned(operands, axis, length), axis, direction)
        if name in _ORDERLESS and dtype.kind == "i":
            xs = [_ORDERLESS[name].accumulate(xs[0], axis, dtype)]
        else:
            for distance in (1 << level for level in range((length - 1).bit_length())):
                heads = _cut(xs, axis, slice(distance))
                tails = combiner(
                    *_cut(xs, axis, slice(-distance)), *_cut(xs, axis, slice(distance, None))
                )
                xs = [np.concatenate(pair, axis) for pair in zip(heads, tails, strict=True)]
        return one_or_all(_cut(xs, axis, direction))

    return scan


def build_map(op: Operation, combiner: Combiner) -> Function:
    shape, pack = op.operands[0].type.shape, op.attributes.get("pack", 1)

    def apply(*operands: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        programs = max(map(len, operands))
        packs = [spread(x, (programs, *shape)).reshape(-1, pack) for x in operands]
        columns = combiner(*(x[:, at] for x in packs for at in range(pack)))
        groups = (columns[at : at + pack] for at in range(0, len(columns), pack))
        return one_or_all([np.stack(group, -1).reshape(programs, *shape) for group in groups])

    return apply


WITH_COMBINER: Final[dict[str, Callable[[Operation, Combiner], Function]]] = {
    "tt.reduce": build_reduction,
    "tt.scan": build_scan,
    "tt.map_elementwise": build_map,
}


@builds("tt.histogram")
def _histogram(op: Operation) -> Function:
    shape, (bins,) = op.operands[0].type.shape, op.results[0].type.shape

    def histogram(x: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
        counted = spread_tile((x >= 0) & (x < bins) & mask, shape)
        programs = len(counted)
        cells = spread(x + bins * np.arange(programs)[:, None], counted.shape)[counted]
        return np.bincount(cells, minlength=programs * bins).reshape(-1, bins).astype(np.int32)

    return histogram


@builds("tt.gather")
def _gather(op: Operation) -> Function:
    axis = op.attributes["axis"] + 1
    length = op.operands[0].type.shape[axis - 1]

    def gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        (x,) = aligned([x], axis, length)
        return np.take_along_axis(x, indices.astype(np.int64).clip(0, length - 1), axis)

    return gather
