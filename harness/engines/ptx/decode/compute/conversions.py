"""Decode the forms of `cvt`."""

from typing import Final

from kernelgauge.engines.ptx.decode.compute.forms import (
    DIRECTIONS,
    FLOAT_TYPES,
    INTEGER_TYPES,
    FloatFlag,
    Form,
    computed,
    decodes,
    float_mode,
    packed_mode,
    width_of,
)
from kernelgauge.engines.ptx.decode.emitter import Emitter

_INTEGERS: Final = ("u8", "s8", *INTEGER_TYPES)
_TYPES: Final = (*_INTEGERS, *FLOAT_TYPES, "tf32", "e4m3x2", "e5m2x2")
_TO_WHOLE: Final = ("rni", "rzi", "rmi", "rpi")
_PACKED: Final = ("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")
_QUICK: Final = frozenset({"f32.f16", "f32.bf16", "f16.f32", "bf16.f32", "f16x2.f32", "bf16x2.f32"})


@decodes("cvt")
def _convert(form: Form, out: Emitter) -> None:
    if form.has("pack"):
        _pack(form, out)
        return
    result, source = form.require(_TYPES), form.require(_TYPES)
    if result in _INTEGERS and source in _INTEGERS:
        _between_integers(form, out, result, source)
    elif result in _INTEGERS:
        form.has("sat")  # It saturates anyway.
        direction = form.require(_TO_WHOLE)[:2]
        mode = float_mode(source, source, direction, form.float_flags("ftz"))
        form.emit(out, f"float.to.{result}", (result, source), mode)
    elif source in _INTEGERS:
        mode = float_mode(result, result, form.require(DIRECTIONS), form.float_flags("sat", "ftz"))
        form.emit(out, f"float.from.{source}", (result, source), mode)
    else:
        _between_floats(form, out, result, source)


def _limits(type_: str) -> tuple[int, int]:
    least = -(1 << width_of(type_) - 1) if type_[0] == "s" else 0
    return least, least + (1 << width_of(type_)) - 1


def _between_integers(form: Form, out: Emitter, result_type: str, source_type: str) -> None:
    result, value = form.slots(out, result_type, source_type)
    if form.has("sat"):
        wide = f"{source_type[0]}64"
        value = computed(out, f"extend.64.{source_type}", wide, value)
        (least, most), (lowest, highest) = _limits(result_type), _limits(source_type)
        for handler, limit in (("max", max(least, lowest)), ("min", min(most, highest))):
            bound = out.constant(limit % (1 << 64), wide)
            value = computed(out, f"{handler}.{wide}", wide, value, bound)
        source_type = wide
    if width_of(result_type) == 64:
        out.emit(f"extend.64.{source_type}", [result], [value])
        return
    if width_of(source_type) < width_of(result_type):
        if width_of(result_type) == 32:
            out.emit(f"extend.32.{source_type}", [result], [value])
            return
        value = computed(out, f"extend.32.{source_type}", "u32", value)
    out.emit(f"extend.32.{result_type}", [result], [value])


def _between_floats(form: Form, out: Emitter, result: str, source: str) -> None:
    flags = form.float_flags("sat", "relu", "satfinite")
    if form.has("ftz"):
        flags |= FloatFlag.FLUSHES_SOURCES if source == "f32" else FloatFlag.NONE
        flags |= FloatFlag.FLUSHES_RESULT if result == "f32" else FloatFlag.NONE
    to_whole = form.take(_TO_WHOLE)
    direction = to_whole[:2] if to_whole else form.take(DIRECTIONS) or "rn"
    handler = "float.round" if to_whole else "float.cvt"
    if f"{result}.{source}" in _QUICK and direction == "rn" and not to_whole and not flags:
        handler = f"cvt.{result}.{source}"
    packs_two = result.endswith("x2") and not source.endswith("x2")
    types = (result, source, source) if packs_two else (result, source)
    form.emit(out, handler, types, float_mode(result, source, direction, flags))


def _pack(form: Form, out: Emitter) -> None:
    form.require(("sat",))
    element, type_ = form.require(_PACKED), form.require(("s32",))
    if form.has("b32"):
        result, *sources = form.slots(out, "b32", type_, type_, "b32")
    else:
        result, *sources = *form.slots(out, "b32", type_, type_), out.constant(0, "b32")
    out.emit("cvt.pack", [result], sources, mode=packed_mode(int(element[1:]), "s", "s", element))
