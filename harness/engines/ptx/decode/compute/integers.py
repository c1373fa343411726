"""Decode integer arithmetic."""

from kernelgauge.engines.ptx.decode.compute.forms import (
    INTEGER_TYPES,
    Form,
    computed,
    decodes,
    unsigned,
    width_of,
)
from kernelgauge.engines.ptx.decode.emitter import Emitter, WordSlot


def _emit_sum(
    form: Form, out: Emitter, name: str, type_: str, result: WordSlot, *terms: WordSlot
) -> None:
    """Emit an `add` or a `sub`, with the form's saturation and carries."""
    takes_carry, gives_carry = form.opcode.endswith("c"), form.has("cc")
    if not takes_carry and not gives_carry:
        handler = f"{name}.sat.{type_}" if form.has("sat") else f"{name}.{unsigned(type_)}"
        out.emit(handler, [result], list(terms))
        return
    zero = out.constant(0, "u32")
    sources = [*terms, out.carry if takes_carry else zero]
    carry = computed(out, f"{name}.carry.{unsigned(type_)}", "u32", *sources)
    out.emit(f"{name}.carrying.{unsigned(type_)}", [result], sources)
    if gives_carry:
        out.emit("or.u32", [out.carry], [carry, zero])


@decodes("add addc sub subc")
def _sum(form: Form, out: Emitter) -> None:
    type_ = form.require(INTEGER_TYPES)
    _emit_sum(form, out, form.opcode[:3], type_, *form.slots(out, type_, type_, type_))


def _product(form: Form) -> tuple[str, str, str]:
    """The handler of the form's product, the type of that, and the type of its factors."""
    part, type_ = form.require(("lo", "hi", "wide")), form.require(INTEGER_TYPES)
    if form.opcode.endswith("24"):
        return f"mul24.{part}.{type_}", type_, type_
    if part == "lo":
        return f"mul.lo.{unsigned(type_)}", type_, type_
    if part == "wide" and width_of(type_) == 64:
        raise form.unsupported()
    result = f"{type_[0]}{2 * width_of(type_)}" if part == "wide" else type_
    return f"mul.{part}.{type_}", result, type_


@decodes("mul mul24")
def _multiply(form: Form, out: Emitter) -> None:
    handler, result, type_ = _product(form)
    form.emit(out, handler, (result, type_, type_))


@decodes("mad madc mad24")
def _multiply_add(form: Form, out: Emitter) -> None:
    handler, sum_type, type_ = _product(form)
    result, a, b, c = form.slots(out, sum_type, type_, type_, sum_type)
    if form.opcode == "mad" and handler.startswith("mul.lo") and not form.left:
        out.emit(f"mad.lo.{unsigned(type_)}", [result], [a, b, c])
    else:
        _emit_sum(form, out, "add", sum_type, result, computed(out, handler, sum_type, a, b), c)


@decodes("div rem min max abs sad")
def _by_sign(form: Form, out: Emitter) -> None:
    type_ = form.require(INTEGER_TYPES)
    count = {"abs": 2, "sad": 4}.get(form.opcode, 3)
    form.emit(out, f"{form.opcode}.{type_}", count * (type_,))


@decodes("neg")
def _negate(form: Form, out: Emitter) -> None:
    type_ = form.require(INTEGER_TYPES)
    result, a = form.slots(out, type_, type_)
    out.emit(f"sub.{unsigned(type_)}", [result], [out.constant(0, type_), a])
