"""Matrix products. They accumulate in the accumulator's type, as tensor cores do."""

import math
from collections.abc import Mapping
from typing import Final

import ml_dtypes
import numpy as np

from kernelgauge.engines.core.numerics import BF16, F16, F32, F64, bits, round_to, widen
from kernelgauge.engines.ttir.dtypes import FLOATS
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.ops.floats import fused_multiply_add
from kernelgauge.engines.ttir.ops.table import Function, builds, operand_dtype, result_dtype
from kernelgauge.engines.ttir.ops.tensor_cores import UNITS, TensorCore
from kernelgauge.engines.ttir.values import spread_tile

_TF32, _TF32_X3, _IEEE, _BF16_X3 = range(4)  # of Triton's InputPrecision
_TF32_BITS: Final = np.uint32(0xFFFFE000)  # sign, exponent and 10 bits of mantissa
_MMA_DEPTH: Final = 16  # products that one instruction sums before it rounds to float16
_LARGE_TILE: Final = 1 << 13  # elements; for fewer, looking for zeros costs more than it saves
_CACHED_ELEMENTS: Final = 1 << 16  # of float64 operands and results, that a core's cache holds

# In the order of Triton's ScaleDotElemType. The 6-bit formats have no lowering.
_SCALED_FORMATS: Final = {0: FLOATS["f8E4M3FN"], 1: FLOATS["f8E5M2"], 5: BF16, 6: F16}
_E2M1: Final = 4


def _filled(x: np.ndarray, axis: int) -> int:
    """How far the nonzero elements reach along `axis`, rounded up to whole instructions."""
    x = bits(x).swapaxes(axis, -1)
    if x.item(x.shape[-1] - 1):
        return x.shape[-1]
    used = np.bitwise_or.reduce(x, tuple(range(x.ndim - 1))).nonzero()[0]
    return (used.item(-1) // _MMA_DEPTH + 1) * _MMA_DEPTH if len(used) else _MMA_DEPTH


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Multiply only the filled corner: in a small case, most of a large tile is masked zeros."""
    height, width = a.shape[-2], b.shape[-1]
    if height * width >= _LARGE_TILE:
        rows, columns = _filled(a, -2), _filled(b, -1)
        if rows < height or columns < width:
            corner = _whole_product(a[..., :rows, :], b[..., :columns])
            if math.isfinite(corner.sum()):  # or else some zero is multiplied by an infinity
                product = np.zeros((*corner.shape[:-2], height, width), corner.dtype)
                product[..., :rows, :columns] = corner
                return product
    return _whole_product(a, b)


def _whole_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """One tile's product, rounded to float32 unless it is float64.

    A tensor core gives the same bits for the same row and column wherever they lie in a tile, and
    flash attention relies on that to recompute its scores. BLAS in float32 does not: the order of
    its sums depends on the position.
    """
    if a.dtype == F64:
        return a @ b.astype(F64, "C", copy=False)
    a, b = widen(a), widen(b)
    product = np.empty((max(len(a), len(b)), *a.shape[1:-1], b.shape[-1]), F32)
    step = max(1, _CACHED_ELEMENTS // (a[0].size + b[0].size + product[0].size))
    for start in range(0, len(product), step):
        part = slice(start, start + step)
        left, right = (x[part] if len(x) > 1 else x for x in (a, b))
        product[part] = left.astype(F64) @ right.astype(F64, "C")
    return product


def _to_tf32(x: np.ndarray) -> np.ndarray:
    return (bits(x) & _TF32_BITS).view(F32)


def _to_bf16(x: np.ndarray) -> np.ndarray:
    return widen(round_to(x, BF16))


def _in_three_products(shorten: Function) -> Function:
    """Split each operand into a short high part and a remainder, and omit remainder * remainder."""

    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a_high, b_high = shorten(a), shorten(b)
        small = _product(shorten(a - a_high), b_high) + _product(a_high, shorten(b - b_high))
        return np.where(np.isnan(small), 0, small) + _product(a_high, b_high)

    return multiply


def _nearest_tf32(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), _to_tf32((bits(x) + 0x1000).view(F32)), x)


_FLOAT32_PRODUCTS: Final[dict[int, Function]] = {
    _TF32: lambda a, b: _product(_to_tf32(a), _to_tf32(b)),
    _TF32_X3: _in_three_products(_nearest_tf32),
    _BF16_X3: _in_three_products(_to_bf16),
}


def _accumulate_narrow(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
    for start in range(0, a.shape[-1], _MMA_DEPTH):
        depth = slice(start, start + _MMA_DEPTH)
        total = round_to(widen(total) + _product(a[..., depth], b[..., depth, :]), total.dtype)
    return total


def _fused_chain(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
    for at in range(a.shape[-1]):
        total = fused_multiply_add(a[..., at, None], b[..., None, at, :], total)
    return total


def _in_three_instructions(unit: TensorCore) -> Function:
    def multiply(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        a_high, b_high = _nearest_tf32(a), _nearest_tf32(b)
        small = unit.multiply(_to_tf32(a - a_high), b_high, np.zeros_like(total))
        small = unit.multiply(a_high, _to_tf32(b - b_high), small)
        return unit.multiply(a_high, b_high, np.where(np.isnan(small), 0, small)) + total

    return multiply


def _promoted_every(depth: int, unit: TensorCore) -> Function:
    """`max_num_imprecise_acc`: partial sums start from zero, and are added in float32."""

    def multiply(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        zero = np.zeros_like(total)
        for start in range(0, a.shape[-1], depth):
            part = slice(start, start + depth)
            total = total + unit.multiply(a[..., part], b[..., part, :], zero)
        return total

    return multiply


def _on_tensor_cores(op: Operation, units: Mapping[int, TensorCore]) -> Function | None:
    dtype, precision = operand_dtype(op), op.attributes.get("inputPrecision", _IEEE)
    if dtype == F64 or (dtype == F32 and precision == _IEEE):
        return _fused_chain
    unit = units.get(dtype.itemsize, units[2])  # a card with no fp8 units converts to float16
    if dtype == F32 and precision == _TF32:
        return lambda a, b, total: unit.multiply(_to_tf32(a), _to_tf32(b), total)
    if dtype == F32:
        return _in_three_instructions(unit) if precision == _TF32_X3 else None
    depth, is_fp8 = op.attributes.get("maxNumImpreciseAcc", 0), dtype.itemsize == 1
    if is_fp8 and units is UNITS[90] and result_dtype(op) == F32:  # Hopper alone heeds it
        if depth <= op.operands[0].type.shape[-1]:
            return _promoted_every(max(-(-depth // unit.terms), 1) * unit.terms, unit)
    return unit.multiply


@builds("tt.dot")
def _dot(op: Operation) -> Function:
    a_shape, b_shape = op.operands[0].type.shape, op.operands[1].type.shape
    if "units" in op.attributes and (modelled := _on_tensor_cores(op, op.attributes["units"])):
        return lambda a, b, total: modelled(spread_tile(a, a_shape), spread_tile(b, b_shape), total)
    dtype = result_dtype(op)
    multiply: Function = _product
    if operand_dtype(op) == F32:
        multiply = _FLOAT32_PRODUCTS.get(op.attributes.get("inputPrecision", _IEEE), _product)

    def dot(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        a, b = spread_tile(a, a_shape), spread_tile(b, b_shape)
        if dtype.kind == "i":
            # Exact, and unlike an integer product it goes through BLAS.
            return total + (a.astype(F64) @ b.astype(F64)).astype(np.int64).astype(dtype)
        if dtype.itemsize < 4:
            return _accumulate_narrow(a, b, total)
        product = multiply(a, b).astype(dtype, copy=False)
        return np.add(product, total, out=product if len(total) <= len(product) else None)

    return dot


def _decode(x: np.ndarray, format_: int, packed_axis: int) -> np.ndarray:
    if format_ != _E2M1:
        return widen(x.view(_SCALED_FORMATS[format_]))
    shape = list(x.shape)
    shape[packed_axis] *= 2
    nibbles = np.stack([bits(x) & 0xF, bits(x) >> 4], axis=packed_axis).reshape(shape)
    return nibbles.view(ml_dtypes.float4_e2m1fn).astype(F32)


def _scale(x: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Multiply each group of elements along the last axis by its scale."""
    if scales.dtype.kind == "i":
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    return x * np.repeat(scales.astype(F32), x.shape[-1] // scales.shape[-1], axis=-1)


@builds("tt.dot_scaled")
def _scaled_dot(op: Operation) -> Function:
    shapes = [operand.type.shape for operand in op.operands]
    *_, a_scaled, b_scaled = op.attributes["operandSegmentSizes"]
    a_format, b_format = op.attributes["a_elem_type"], op.attributes["b_elem_type"]
    a_axis = -1 if op.attributes.get("lhs_k_pack", True) else -2
    b_axis = -2 if op.attributes.get("rhs_k_pack", True) else -1

    def dot(*operands: np.ndarray) -> np.ndarray:
        a, b, total, *scales = map(spread_tile, operands, shapes)
        a, b = _decode(a, a_format, a_axis), _decode(b, b_format, b_axis)
        if a_scaled:
            a = _scale(a, scales[0])
        if b_scaled:
            b = _scale(b.swapaxes(-1, -2), scales[-1]).swapaxes(-1, -2)
        return round_to(_product(a, b) + widen(total), total.dtype)

    return dot
