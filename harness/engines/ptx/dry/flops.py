"""Counts the floating-point work of one thread's step."""

import math
import re
from typing import Final

from kernelgauge.engines.ptx.decode.compute.matrices import FACTOR_WIDTHS
from kernelgauge.engines.ptx.decode.steps import DecodedStep

_WARP_SIZE: Final = 32
_SHAPE: Final = re.compile(r"m(\d+)n(\d+)k(\d+)")
_NO_ARITHMETIC: Final = ("cvt", "to", "from", "setp", "testp")
_QUADS: Final = 4  # `mma.m8n8k4.f16` makes this many products at once


def arithmetic(step: DecodedStep) -> int:
    """A multiply-add counts as two, and a function such as `exp` as one."""
    name, *rest = step.handler.split(".")
    if name == "float":
        name = rest[0]
    elif rest[-1:] != ["f32"]:
        return 0
    if name in _NO_ARITHMETIC:
        return 0
    is_pair = step.statement is not None and step.statement.mnemonic.endswith("x2")
    return (2 if name == "fma" else 1) * (2 if is_pair else 1)


def matrix_product(step: DecodedStep) -> tuple[float, int] | None:
    """A thread's share of the FLOPs of the step's whole statement, and the bits of its operands."""
    if not step.handler.startswith("mma.") or step.statement is None:
        return None
    modifiers = step.statement.modifiers
    [shape] = filter(None, map(_SHAPE.fullmatch, modifiers))
    flops = 2 * math.prod(map(int, shape.groups()))
    if step.handler == "mma.quads":
        flops *= _QUADS
    widths = (FACTOR_WIDTHS[name] for name in modifiers if name in FACTOR_WIDTHS)
    return flops / _WARP_SIZE, min(widths, default=16)
