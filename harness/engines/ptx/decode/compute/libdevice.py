"""Decode the calls of libdevice's functions that were kept from being inlined."""

import math
import struct
from collections.abc import Sequence
from typing import Final

from kernelgauge.engines.ptx.decode.compute.forms import computed, float_mode
from kernelgauge.engines.ptx.decode.emitter import Emitter, WordSlot
from kernelgauge.engines.ptx.syntax import FloatLiteral

_OF_ONE: Final = (
    "exp exp2 exp10 expm1 log log2 log10 log1p sin cos tan sinpi cospi asin acos atan sinh cosh "
    "tanh asinh acosh atanh erf erfc erfcx erfinv erfcinv normcdf normcdfinv lgamma tgamma cbrt "
    "rcbrt rsqrt"
)
_SOURCE_COUNTS: Final = {**dict.fromkeys(_OF_ONE.split(), 1), "pow": 2, "powi": 2, "atan2": 2}
_SINE_AND_COSINE: Final = {"sincos": ("sin", "cos"), "sincospi": ("sinpi", "cospi")}
# The fast forms are made of `ex2.approx` and `lg2.approx`, with these factors.
_BEFORE_EXP2: Final = {"exp": math.log2(math.e), "exp10": math.log2(10)}
_AFTER_LOG2: Final = {"log": math.log(2), "log10": math.log10(2)}


def _in_float32(out: Emitter, name: str, *sources: WordSlot) -> WordSlot:
    handler = "mul.f32" if name == "mul" else f"float.{name}"
    return computed(out, handler, "f32", *sources, mode=float_mode("f32"))


def _constant(out: Emitter, value: float) -> WordSlot:
    return out.source(FloatLiteral(int.from_bytes(struct.pack(">f", value)), 4), "f32")


def _last_fast_step(
    out: Emitter, name: str, arguments: Sequence[WordSlot]
) -> tuple[str, list[WordSlot]]:
    """Emit all but the last step of a fast form. `__powf` of a negative number is NaN, for one."""
    x = arguments[0]
    if name in _BEFORE_EXP2:
        return "exp2", [_in_float32(out, "mul", x, _constant(out, _BEFORE_EXP2[name]))]
    if name in _AFTER_LOG2:
        return "mul", [_in_float32(out, "log2", x), _constant(out, _AFTER_LOG2[name])]
    if name == "pow":
        return "exp2", [_in_float32(out, "mul", arguments[1], _in_float32(out, "log2", x))]
    return name, list(arguments)


def decode_library_call(
    name: str, results: Sequence[WordSlot], arguments: Sequence[WordSlot], out: Emitter
) -> bool:
    """Returns False for a function that is not known."""
    if not name.startswith("__nv_"):
        return False
    is_fast = name.startswith("__nv_fast_")
    name, type_, bits = name.removeprefix("__nv_").removeprefix("fast_"), "f64", 64
    if name == "frsqrt_rn":
        name, type_, bits = "rsqrt", "f32", 32
    elif name not in _SOURCE_COUNTS and name.endswith("f"):
        name, type_, bits = name[:-1], "f32", 32
    widths, mode = [slot.bits for slot in (*results, *arguments)], float_mode(type_)
    if name in _SINE_AND_COSINE and not results and widths == [bits, 64, 64]:
        for function, pointer in zip(_SINE_AND_COSINE[name], arguments[1:], strict=True):
            value = computed(out, f"float.{function}", type_, arguments[0], mode=mode)
            out.store(None, type_, pointer, 0, value)
        return True
    if name == "powi" and widths == [bits, bits, 32]:
        exponent = computed(out, "float.from.s32", type_, arguments[1], mode=mode)
        name, arguments = "pow", [arguments[0], exponent]
    elif name not in _SOURCE_COUNTS or widths != (1 + _SOURCE_COUNTS[name]) * [bits]:
        return False
    if len(results) != 1:
        return False
    if is_fast and type_ == "f32":
        name, arguments = _last_fast_step(out, name, arguments)
    out.emit(f"float.{name}", list(results), list(arguments), mode=mode)
    return True
