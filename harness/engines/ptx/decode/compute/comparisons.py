"""Decode comparisons, and the instructions that choose by them."""

from typing import Final

from kernelgauge.engines.ptx.decode.compute.forms import (
    BIT_TYPES,
    FLOAT_TYPES,
    INTEGER_TYPES,
    FloatFlag,
    Form,
    computed,
    decodes,
    float_mode,
    unsigned,
    width_of,
)
from kernelgauge.engines.ptx.decode.emitter import Emitter, WordSlot
from kernelgauge.engines.ptx.syntax import PtxOperand

_LESS, _EQUAL, _GREATER, _UNORDERED, _HIGH_PART = 1, 2, 4, 8, 16
_ORDERED: Final = {
    "lt": _LESS,
    "le": _LESS | _EQUAL,
    "eq": _EQUAL,
    "ne": _LESS | _GREATER,
    "ge": _GREATER | _EQUAL,
    "gt": _GREATER,
}
_UNSIGNED: Final = {"lo": "lt", "ls": "le", "hs": "ge", "hi": "gt"}
OUTCOMES: Final = {
    **_ORDERED,
    **{f"{name}u": outcomes | _UNORDERED for name, outcomes in _ORDERED.items()},
    **{name: _ORDERED[signed] for name, signed in _UNSIGNED.items()},
    "num": _LESS | _EQUAL | _GREATER,
    "nan": _UNORDERED,
}
"""The outcomes for which each comparison is true."""

_TYPES: Final = (*BIT_TYPES, *INTEGER_TYPES, *FLOAT_TYPES)
_TRUTH_TABLES: Final = {"and": 0b1000, "or": 0b1110, "xor": 0b0110}
_CLASSES: Final = {
    "subnormal": 0b0001,
    "normal": 0b0010,
    "finite": 0b0011,
    "infinite": 0b0100,
    "number": 0b0111,
    "notanumber": 0b1000,
}
_ONES: Final = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}


class _Test:
    """The comparison of a `setp` or a `set`, which may be combined with a predicate."""

    def __init__(self, form: Form, out: Emitter, type_: str) -> None:
        self._out = out
        name, combination = form.require(OUTCOMES), form.take(_TRUTH_TABLES)
        self._outcomes, self._table = OUTCOMES[name], _TRUTH_TABLES[combination or "and"]
        self._handler, self._mode = _comparing(
            form, unsigned(type_) if name in _UNSIGNED else type_
        )
        self.target: PtxOperand
        self.target, a, b, *other = form.operands(4 if combination else 3)
        self._sources = [out.source(a, type_), out.source(b, type_)]
        self._other = out.source(other[0], "pred") if other else None

    def emit(self, results: list[WordSlot], part: int = 0) -> None:
        """A second result is made of the comparison's opposite."""
        out = self._out
        is_direct = self._other is None and len(results) == 1
        tested = results[0] if is_direct else out.temporary("pred")
        outcomes = self._outcomes | part * _HIGH_PART
        out.emit(self._handler, [tested], self._sources, mode=self._mode, immediate=outcomes)
        if not is_direct:
            other = self._other or out.constant(1, "pred")
            out.emit("combine.pred", results, [tested, other], mode=self._table)

    def of_part(self, part: int) -> WordSlot:
        self.emit([result := self._out.temporary("pred")], part)
        return result


def _comparing(form: Form, type_: str) -> tuple[str, int]:
    """The handler that compares that type, and its mode."""
    if type_ not in FLOAT_TYPES:
        return f"setp.{type_ if type_[0] == 's' else unsigned(type_)}", 0
    flags = form.float_flags("ftz")
    is_quick = type_ == "f32" and flags == FloatFlag.NONE
    return "setp.f32" if is_quick else "float.setp", float_mode(type_, flags=flags)


def _selecting(type_: str) -> str:
    return "selp.u64" if width_of(type_) == 64 else "selp.u32"


@decodes("setp")
def _set_predicate(form: Form, out: Emitter) -> None:
    type_ = form.require(_TYPES)
    test = _Test(form, out, type_)
    results = out.results(test.target, "pred")
    if not type_.endswith("x2"):
        test.emit(results)
        return
    for result, tested in zip(results, [test.of_part(0), test.of_part(1)], strict=False):
        out.emit("or.u32", [result], [tested, tested])


@decodes("set")
def _set(form: Form, out: Emitter) -> None:
    result_type, type_ = form.require(_TYPES), form.require(_TYPES)
    if width_of(result_type) == 64:
        raise form.unsupported()
    test, zero = _Test(form, out, type_), out.constant(0, "u32")
    result, is_pair = out.result(test.target, result_type), type_.endswith("x2")
    true = _ONES.get(result_type.removesuffix("x2"), 0xFFFF if is_pair else 0xFFFFFFFF)
    if not is_pair:
        out.emit("selp.u32", [result], [out.constant(true, "u32"), zero, test.of_part(0)])
        return
    halves = [
        computed(out, "selp.u32", "u32", out.constant(bits, "u32"), zero, test.of_part(part))
        for part, bits in enumerate((true & 0xFFFF, true << 16 & 0xFFFFFFFF))
    ]
    out.emit("or.u32", [result], halves)


@decodes("selp")
def _select(form: Form, out: Emitter) -> None:
    type_ = form.require(_TYPES)
    form.emit(out, _selecting(type_), (type_, type_, type_, "pred"))


@decodes("slct")
def _select_by_sign(form: Form, out: Emitter) -> None:
    type_, by = form.require(_TYPES), form.require(("s32", "f32"))
    result, a, b, c = form.slots(out, type_, type_, type_, by)
    handler, mode = _comparing(form, by)
    zero = out.constant(0, "u32")
    is_first = computed(out, handler, "pred", c, zero, mode=mode, immediate=OUTCOMES["ge"])
    out.emit(_selecting(type_), [result], [a, b, is_first])


@decodes("cnot")
def _logical_not(form: Form, out: Emitter) -> None:
    type_ = form.require(BIT_TYPES)
    result, a = form.slots(out, type_, type_)
    zero = out.constant(0, type_)
    is_zero = computed(out, f"setp.{unsigned(type_)}", "pred", a, zero, immediate=_EQUAL)
    out.emit(_selecting(type_), [result], [out.constant(1, type_), zero, is_zero])


@decodes("testp")
def _test_class(form: Form, out: Emitter) -> None:
    classes, type_ = _CLASSES[form.require(_CLASSES)], form.require(("f32", "f64"))
    form.emit(out, "float.testp", ("pred", type_), float_mode(type_), classes)
