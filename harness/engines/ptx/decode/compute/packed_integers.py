"""Decode the instructions on the bytes or the halves of a word."""

from typing import Final

from kernelgauge.engines.ptx.decode.compute.comparisons import OUTCOMES
from kernelgauge.engines.ptx.decode.compute.forms import Form, decodes, packed_mode
from kernelgauge.engines.ptx.decode.emitter import Emitter

_TYPES: Final = ("u32", "s32")
_FOUR_WORDS: Final = ("b32", "b32", "b32", "b32")


@decodes("dp4a dp2a")
def _dot_product(form: Form, out: Emitter) -> None:
    mode = packed_mode(8, form.require(_TYPES), form.require(_TYPES))
    is_high = form.opcode == "dp2a" and form.require(("lo", "hi")) == "hi"
    form.emit(out, form.opcode, _FOUR_WORDS, mode, 2 if is_high else 0)


@decodes("vadd2 vadd4 vsub2 vsub4 vavrg2 vavrg4 vabsdiff2 vabsdiff4 vmin2 vmin4 vmax2 vmax4")
@decodes("vset2 vset4")
def _video(form: Form, out: Emitter) -> None:
    name, width = form.opcode[:-1], 32 // int(form.opcode[-1])
    result = "u32" if name == "vset" else form.require(_TYPES)
    a, b = form.require(_TYPES), form.require(_TYPES)
    mode = packed_mode(width, a, b, result, saturates=form.has("sat"), adds=form.has("add"))
    outcomes = OUTCOMES[form.require(OUTCOMES)] if name == "vset" else 0
    form.emit(out, name, _FOUR_WORDS, mode, outcomes)
