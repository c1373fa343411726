"""Operations that make tensors or move their elements about."""

import numpy as np

from kernelgauge.engines.core import numerics
from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.arrays import common_shape, ramp, spread
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.ir import Bits, Operation
from kernelgauge.engines.ttir.ops.table import Function, builds, result_dtype
from kernelgauge.engines.ttir.values import combine, spread_tile


def _scalar(literal: Bits | float, dtype: np.dtype) -> np.ndarray:
    if isinstance(literal, Bits):
        return numerics.integer(literal.pattern, dtype)
    if isinstance(literal, int):
        return numerics.integer(literal, dtype)
    return numerics.round_to(np.array([literal]), dtype)


@builds("arith.constant")
def _constant(op: Operation) -> Function:
    literal, dtype, shape = op.attributes["value"], result_dtype(op), op.results[0].type.shape
    if isinstance(literal, bytes):
        value = np.frombuffer(literal, dtype)
    else:
        value = np.concatenate([_scalar(item, dtype) for item in np.array(literal, object).flat])
    value = value.reshape((1, *shape) if value.size > 1 else (1,) * (len(shape) + 1))
    return lambda: value


@builds("ub.poison")
def _undefined(op: Operation) -> Function:
    ones = (1,) * (len(op.results[0].type.shape) + 1)
    if op.results[0].type.pointee:
        size = dtype_of(op.results[0].type.pointee).itemsize
        return lambda: Address(0, np.zeros(ones, np.int64), size)
    return lambda: np.zeros(ones, result_dtype(op))


@builds("tt.make_range")
def _range(op: Operation) -> Function:
    start = op.attributes["start"]
    steps = ramp(op.attributes["end"] - start)[None]
    return lambda: steps + start if start else steps


def _indexer(op: Operation, index: tuple[slice | None, ...], new_axis: int) -> Function:
    """Insert axes of length 1, the first at `new_axis`."""
    if not op.results[0].type.pointee:
        return lambda x: x[index]

    def insert(x: Address | np.ndarray) -> Address | np.ndarray:
        if not isinstance(x, Address):
            return x[index]
        origin = x.origin if isinstance(x.origin, int) else x.origin[index]
        return Address(origin, x.offset[index], x.unit, x.lane + (x.lane >= new_axis), x.width)

    return insert


@builds("tt.splat")
def _splat(op: Operation) -> Function:
    return _indexer(op, (slice(None),) + (None,) * len(op.results[0].type.shape), 1)


@builds("tt.expand_dims")
def _expand_dims(op: Operation) -> Function:
    axis = op.attributes["axis"] + 1
    return _indexer(op, (slice(None),) * axis + (None,), axis)


@builds("tt.trans")
def _transpose(op: Operation) -> Function:
    order = (0, *(axis + 1 for axis in op.attributes["order"]))
    return lambda x: combine(lambda array: array.transpose(order), x)


@builds("tt.reshape", "tt.unsplat")
def _reshape(op: Operation) -> Function:
    before, after = op.operands[0].type.shape, op.results[0].type.shape

    def reshape(x: np.ndarray) -> np.ndarray:
        if x.size == len(x):
            return x.reshape((-1,) + (1,) * len(after))
        return spread_tile(x, before).reshape((-1, *after))

    return lambda x: combine(reshape, x)


@builds("tt.cat")
def _concatenate(op: Operation) -> Function:
    shapes = [operand.type.shape for operand in op.operands]

    def concatenate(*xs: np.ndarray) -> np.ndarray:
        programs = max(map(len, xs))
        parts = [spread(x, (programs, *shape)) for x, shape in zip(xs, shapes, strict=True)]
        return np.concatenate(parts, axis=1)

    return lambda *xs: combine(concatenate, *xs)


@builds("tt.join")
def _join(op: Operation) -> Function:
    def join(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        pairs = np.empty((*common_shape(a.shape, b.shape), 2), a.dtype)
        pairs[..., 0], pairs[..., 1] = a, b
        return pairs

    return lambda a, b: combine(join, a, b)


@builds("tt.split")
def _split(op: Operation) -> Function:
    return lambda x: (combine(lambda y: y[..., 0], x), combine(lambda y: y[..., -1], x))


def select(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    chosen = np.count_nonzero(condition)
    if chosen == condition.size:
        return a
    return np.where(condition, a, b) if chosen else b


@builds("arith.select")
def _select(op: Operation) -> Function:
    # A scalar condition may choose between whole tensors.
    missing = len(op.results[0].type.shape) - len(op.operands[0].type.shape)
    index = (..., *(None,) * missing)

    def choose(condition: np.ndarray, a: Address, b: Address) -> Address:
        condition = condition[index]
        whole = condition.size == len(condition)
        return combine(lambda x, y: select(condition, x, y), a, b, keep_lane=whole)

    return choose if missing or op.results[0].type.pointee else select
