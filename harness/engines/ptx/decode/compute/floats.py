"""Decode float arithmetic, and the instructions that approximate functions."""

from typing import Final

from kernelgauge.engines.ptx.decode.compute.forms import (
    FLOAT_TYPES,
    Form,
    decodes,
    float_mode,
)
from kernelgauge.engines.ptx.decode.emitter import Emitter

_OF_ONE: Final = "neg abs rcp sqrt rsqrt ex2 lg2 sin cos tanh"
_OF_TWO: Final = "add sub mul div min max copysign"
_SOURCE_COUNTS: Final = dict.fromkeys(_OF_ONE.split(), 1) | dict.fromkeys(_OF_TWO.split(), 2)
_SOURCE_COUNTS.update(fma=3, mad=3)
_RENAMED: Final = {"mad": "fma", "ex2": "exp2", "lg2": "log2"}
_QUICK_IN_FLOAT32: Final = frozenset(
    {"add", "sub", "mul", "div", "min", "max", "neg", "abs", "rcp", "sqrt", "fma"}
)


@decodes(" ".join(_SOURCE_COUNTS), of_floats=True)
def _arithmetic(form: Form, out: Emitter) -> None:
    name, type_ = _RENAMED.get(form.opcode, form.opcode), form.require(FLOAT_TYPES)
    if form.take(("approx", "full")) == "approx" and name == "div":
        name = "div.approx"
    elif name in ("min", "max") and form.has("NaN"):
        name += ".NaN"
    direction = form.take(("rn", "rz", "rm", "rp")) or "rn"
    clamps, flushes = form.float_flags("sat", "relu"), form.float_flags("ftz")
    handler = f"float.{name}"
    if type_ == "f32" and name in _QUICK_IN_FLOAT32 and direction == "rn" and not clamps:
        handler = f"{name}.ftz.f32" if flushes else f"{name}.f32"
    mode = float_mode(type_, type_, direction, clamps | flushes)
    form.emit(out, handler, (1 + _SOURCE_COUNTS[form.opcode]) * (type_,), mode)
