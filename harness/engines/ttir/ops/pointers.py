"""Pointer arithmetic, which keeps track of the axis along which pointers are consecutive."""

from functools import lru_cache

import numpy as np

from kernelgauge.engines.core.addresses import Address, retype
from kernelgauge.engines.core.arrays import Shape, along, ramp, spread
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.ops.table import Function, builds, result_dtype


@lru_cache(maxsize=64)
def _counting(shape: Shape, axis: int, dtype: np.dtype) -> bytes:
    return spread(along(ramp(shape[axis]), axis, len(shape)).astype(dtype), shape).tobytes()


def _consecutive_axis(term: np.ndarray, offset: np.ndarray) -> tuple[int, np.ndarray | None]:
    """An axis along which `term` counts up by one and `offset` is constant, or 0.

    The second result is `term` less that count, or None if nothing is left of it.
    """
    if term.itemsize < 4:  # A narrow integer may wrap as it counts.
        return 0, term
    stride = 1
    for axis in range(term.ndim - 1, 0, -1):
        width = term.shape[axis]
        if width > 1 and offset.shape[axis] == 1 and term.item(stride) - term.item(0) == 1:
            steps = ramp(width)
            if term.base is steps and term.size == width:
                return axis, None
            first = term[(slice(None),) * axis + (slice(1),)]
            if (term - first).tobytes() == _counting(term.shape, axis, term.dtype):
                return axis, first
        stride *= width
    return 0, term


@builds("tt.addptr")
def _advance(op: Operation) -> Function:
    size = dtype_of(op.results[0].type.pointee).itemsize
    shape = (1, *op.results[0].type.shape)

    def advance(address: Address, *terms: np.ndarray) -> Address:
        offset, lane = address.offset, address.lane
        scale = size // address.unit
        for term in terms:
            rest: np.ndarray | None = term
            if scale != 1:
                rest = term.astype(np.int64) * scale
            elif not lane:
                if term.size > len(term):
                    lane, rest = _consecutive_axis(term, offset)
            elif term.shape[lane] > 1:
                offset, lane = offset + along(ramp(shape[lane]), lane, term.ndim), 0
            if rest is not None:
                offset = offset + rest
        return Address(address.origin, offset, address.unit, lane, shape[lane])

    return advance


@builds("tt.bitcast", "arith.bitcast")
def _bitcast(op: Operation) -> Function:
    if pointee := op.results[0].type.pointee:
        size = dtype_of(pointee).itemsize
        return lambda address: retype(address, size)
    dtype = result_dtype(op)
    return lambda x: x.view(dtype)
