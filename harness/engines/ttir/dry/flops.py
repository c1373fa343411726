"""Counts the floating-point work of one program in one block."""

from typing import Final

from kernelgauge.engines.ttir.dtypes import FLOATS, dtype_of
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Routine
from kernelgauge.engines.ttir.ops.floats import FUNCTIONS

_PER_ELEMENT: Final = dict.fromkeys(FUNCTIONS, 1) | {
    "math.fma": 2,
    "tt.clampf": 2,
    "tt.extern_elementwise": 1,
    "tt.elementwise_inline_asm": 1,
}
_E2M1: Final = 4  # two to a byte


def _arithmetic(op: Operation) -> int:
    if op.name in ("tt.reduce", "tt.scan", "tt.map_elementwise"):
        return op.operands[0].type.size * sum(map(_arithmetic, op.walk()))
    if op.name in _PER_ELEMENT and op.results[0].type.element in FLOATS:
        return _PER_ELEMENT[op.name] * op.results[0].type.size
    return 0


def _products(op: Operation) -> int:
    if op.name not in ("tt.dot", "tt.dot_scaled"):
        return 0
    packed = op.attributes.get("a_elem_type") == _E2M1 and op.attributes.get("lhs_k_pack", True)
    return 2 * op.results[0].type.size * op.operands[0].type.shape[-1] * (2 if packed else 1)


def operand_bits(op: Operation) -> int | None:
    """The width of a matrix product's operands, or None for any other operation."""
    if op.name == "tt.dot_scaled":
        return 4 if op.attributes.get("a_elem_type") == _E2M1 else 8
    if op.name == "tt.dot":
        return 8 * dtype_of(op.operands[0].type.element).itemsize
    return None


def count_flops(routine: Routine) -> tuple[int, int]:
    """The FLOPs of a block: the total, and the part in matrix products.

    Masked lanes count, because the GPU computes them too.
    """
    products = sum(map(_products, routine.operations))
    return sum(map(_arithmetic, routine.operations)) + products, products
