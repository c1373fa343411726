"""Decode `mma`, `ldmatrix` and `movmatrix`. The handlers' files describe the fragments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from kernelgauge.engines.ptx.decode.compute.forms import (
    Form,
    decodes,
    float_mode,
    format_of,
    packed_mode,
)
from kernelgauge.engines.ptx.decode.emitter import Emitter, WordSlot

FACTOR_WIDTHS: Final = {
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("s8", "u8"), 8),
    **dict.fromkeys(("s4", "u4"), 4),
    "tf32": 32,
    "f64": 64,
    "b1": 1,
}
SUM_TYPES: Final = ("f16", "f32", "f64", "s32")
LAYOUTS: Final = ("row", "col")
_SHAPE: Final = re.compile(r"m(8|16|32)n(8|16|32)k([0-9]{1,3})")


def take_shape(form: Form) -> tuple[int, int, int]:
    """Take `.sync`, `.aligned` and the shape, and return its m, n and k."""
    form.require(("sync",))
    form.has("aligned")
    shape = form.require([modifier for modifier in form.left if _SHAPE.fullmatch(modifier)])
    m, n, k = map(int, re.findall("[0-9]+", shape))
    return m, n, k


def register_type(element: str) -> str:
    """The type of a register that holds a fragment's elements."""
    return element if element in ("f32", "f64") else "b32"


def step_depth(element: str) -> int:
    """The values of k that one register of B covers, over the warp."""
    return 4 * max(32 // FACTOR_WIDTHS[element], 1)


def tile_registers(element: str) -> int:
    """The registers that hold an 8x8 tile of C or of D."""
    return 1 if element == "f16" else 2


@dataclass(frozen=True)
class TileProduct:
    """The types of a matrix product, with the handler that multiplies one column of its tiles."""

    d: str
    a: str
    c: str
    handler: str
    mode: int

    @classmethod
    def of(cls, form: Form, d: str, a: str, b: str, c: str) -> "TileProduct":
        width = FACTOR_WIDTHS[a]
        if width != FACTOR_WIDTHS[b] or (width > 8) == ("s32" in (c, d)):
            raise form.unsupported()
        if width > 8:
            form.has("rn")
            is_quick = width == 16 and c == d == "f32"
            return cls(d, a, c, f"mma.f32.{a}" if is_quick else "mma.floats", float_mode(d, a))
        if width == 1:
            form.require(("popc",))
            return cls(d, a, c, f"mma.{form.require(('and', 'xor'))}", 0)
        return cls(
            d, a, c, f"mma.{width}", packed_mode(width, a, b, saturates=form.has("satfinite"))
        )

    def emit(
        self,
        out: Emitter,
        d: Sequence[WordSlot],
        a: Sequence[WordSlot],
        b: Sequence[WordSlot],
        c: Sequence[WordSlot],
    ) -> None:
        """A has one or two bands of 8 rows, and B one or two steps along k."""
        shape = len(a) // len(b) - 1 | len(b) - 1 << 1
        if self.c != "s32":
            shape |= format_of(self.c) << 8
        out.emit(
            self.handler, list(d), [*a, *b, *c], mode=self.mode, immediate=shape, whole_warp=True
        )


@decodes("mma")
def _multiply(form: Form, out: Emitter) -> None:
    m, n, k = take_shape(form)
    layouts = form.require(LAYOUTS), form.require(LAYOUTS)
    d_type, a_type = form.require(SUM_TYPES), form.require(FACTOR_WIDTHS)
    product = TileProduct.of(
        form, d_type, a_type, form.require(FACTOR_WIDTHS), form.require(SUM_TYPES)
    )
    operands = form.operands(4)
    d = out.results(operands[0], register_type(d_type))
    a, b = (out.sources(operand, register_type(a_type)) for operand in operands[1:3])
    c = out.sources(operands[3], register_type(product.c))
    counts = len(d), len(a), len(b), len(c)
    d_count, c_count = tile_registers(d_type), tile_registers(product.c)
    bands, steps = m // 8, k // step_depth(a_type)
    if (m, n, k, a_type) == (8, 8, 4, "f16") and counts == (4 * d_count, 2, 2, 4 * c_count):
        shape = int(layouts[0] == "row") | int(layouts[1] == "col") << 1 | format_of(product.c) << 8
        out.emit("mma.quads", d, [*a, *b, *c], mode=product.mode, immediate=shape, whole_warp=True)
        return
    is_known = layouts == LAYOUTS and n == 8 and bands <= 2 and steps in (1, 2)
    if not is_known or counts != (bands * d_count, bands * steps, steps, bands * c_count):
        raise form.unsupported()
    product.emit(out, d, a, b, c)


def _take_8x8(form: Form) -> None:
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        form.require((modifier,))


@decodes("ldmatrix")
def _load_matrices(form: Form, out: Emitter) -> None:
    _take_8x8(form)
    count = int(form.require(("x1", "x2", "x4"))[1])
    space = "shared" if form.take(("shared", "shared::cta")) else None
    fragments, address = form.operands(2)
    results = out.results(fragments, "b32")
    if len(results) != count:
        raise form.unsupported()
    rows = out.load_rows(address, space, 8 * count)
    out.emit("ldmatrix", results, rows, mode=int(form.has("trans")), whole_warp=True)


@decodes("movmatrix")
def _transpose(form: Form, out: Emitter) -> None:
    _take_8x8(form)
    form.require(("trans",))
    result, source = form.slots(out, "b32", "b32")
    out.emit("movmatrix", [result], [source], mode=1, whole_warp=True)
