"""Decode logic, shifts, and the instructions that count, extract and rearrange bits."""

from typing import Final

from kernelgauge.engines.ptx.decode.compute.forms import (
    BIT_TYPES,
    INTEGER_TYPES,
    Form,
    computed,
    decodes,
    unsigned,
    width_of,
)
from kernelgauge.engines.ptx.decode.emitter import Emitter, WordSlot
from kernelgauge.engines.ptx.syntax import IntegerLiteral

_WORD_TYPES: Final = ("b32", "b64", "u32", "u64", "s32", "s64")
# For each mode of `prmt`, the selectors that the values 3, 2, 1 and 0 of its last source stand for.
_SELECTORS: Final = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


def _with_constant(out: Emitter, handler: str, value: WordSlot, constant: int) -> WordSlot:
    return computed(out, handler, "u32", value, out.constant(constant, "u32"))


def _signed_or_not(type_: str) -> str:
    return type_ if type_[0] == "s" else unsigned(type_)


@decodes("and or xor not")
def _logic(form: Form, out: Emitter) -> None:
    type_ = form.require((*BIT_TYPES, "pred"))
    suffix = "u32" if type_ == "pred" else unsigned(type_)
    if form.opcode != "not":
        form.emit(out, f"{form.opcode}.{suffix}", (type_, type_, type_))
        return
    result, a = form.slots(out, type_, type_)
    ones = 1 if type_ == "pred" else (1 << width_of(type_)) - 1
    out.emit(f"xor.{suffix}", [result], [a, out.constant(ones, type_)])


@decodes("lop3")
def _look_up(form: Form, out: Emitter) -> None:
    type_ = form.require(("b32",))
    result, *sources, table = form.operands(5)
    if not isinstance(table, IntegerLiteral):
        raise form.unsupported()
    read = [out.source(source, type_) for source in sources]
    out.emit("lop3", [out.result(result, type_)], read, mode=table.value & 0xFF)


@decodes("shl shr")
def _shift(form: Form, out: Emitter) -> None:
    type_ = form.require((*BIT_TYPES, *INTEGER_TYPES))
    form.emit(out, f"{form.opcode}.{_signed_or_not(type_)}", (type_, type_, "u32"))


def _limited(form: Form, out: Emitter, *counts: WordSlot) -> list[WordSlot]:
    """Counts of bits, as `.clamp` or `.wrap` makes them."""
    if form.require(("clamp", "wrap")) == "clamp":
        return [_with_constant(out, "min.u32", count, 32) for count in counts]
    return [_with_constant(out, "and.u32", count, 31) for count in counts]


@decodes("shf")
def _funnel_shift(form: Form, out: Emitter) -> None:
    type_ = form.require(("b32",))
    result, low, high, count = form.slots(out, type_, type_, type_, "u32")
    out.emit(f"shf.{form.require(('l', 'r'))}", [result], [low, high, *_limited(form, out, count)])


@decodes("bmsk")
def _mask(form: Form, out: Emitter) -> None:
    result, *counts = form.slots(out, form.require(("b32",)), "u32", "u32")
    out.emit("bmsk", [result], _limited(form, out, *counts))


@decodes("szext")
def _extend(form: Form, out: Emitter) -> None:
    type_ = form.require(("u32", "s32"))
    result, a, count = form.slots(out, type_, type_, "u32")
    out.emit(f"bfe.{type_}", [result], [a, out.constant(0, "u32"), *_limited(form, out, count)])


@decodes("bfe bfi")
def _field(form: Form, out: Emitter) -> None:
    type_ = form.require(_WORD_TYPES)
    values = (type_, type_) if form.opcode == "bfe" else (type_, type_, type_)
    form.emit(out, f"{form.opcode}.{_signed_or_not(type_)}", (*values, "u32", "u32"))


@decodes("popc clz bfind brev")
def _count(form: Form, out: Emitter) -> None:
    type_ = form.require(_WORD_TYPES)
    name = f"{form.opcode}.shiftamt" if form.has("shiftamt") else form.opcode
    result = type_ if form.opcode == "brev" else "u32"
    form.emit(out, f"{name}.{_signed_or_not(type_)}", (result, type_))


@decodes("fns")
def _find_set_bit(form: Form, out: Emitter) -> None:
    form.emit(out, "fns", (form.require(("b32",)), "b32", "u32", "s32"))


@decodes("prmt")
def _permute(form: Form, out: Emitter) -> None:
    type_ = form.require(("b32",))
    result, a, b, selectors = form.slots(out, type_, type_, type_, type_)
    if mode := form.take(_SELECTORS):
        start = _with_constant(out, "shl.u32", _with_constant(out, "and.u32", selectors, 3), 4)
        chosen = computed(out, "shr.u64", "u64", out.constant(_SELECTORS[mode], "u64"), start)
        selectors = computed(out, "extend.32.u32", "u32", chosen)
    out.emit("prmt", [result], [a, b, selectors])
