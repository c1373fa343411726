"""Rewrite a kernel's IR to compute in float64, and mark the places where it used to round."""

import re
from dataclasses import replace
from functools import cache
from typing import Any, Final

from kernelgauge.engines.core.constants import as_written, is_short
from kernelgauge.engines.core.sites import Rounded, RoundingSite
from kernelgauge.engines.ttir.exact.ops import NARROW, REFUSE, ROUND, WIDEN, CurrentRun
from kernelgauge.engines.ttir.exact.sums import accumulating, terms_of_sums
from kernelgauge.engines.ttir.flow import ACCESSES, Flow
from kernelgauge.engines.ttir.ir import Block, Module, Operation, Type, Value
from kernelgauge.engines.ttir.ops import BUILDERS
from kernelgauge.engines.ttir.ops.floats import FUNCTIONS

# 8-bit floats are missing, as in the oracle: their rounding is what an op means.
_FORMATS: Final = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
_SHADOWED: Final = {*_FORMATS, "f64"}
_CHOOSING: Final = re.compile(r"arith\.(max|min)|math\.(ceil|floor)")
_ARITHMETIC: Final = {
    *(name for name in FUNCTIONS if not _CHOOSING.match(name)),
    *("math.fma", "tt.dot", "tt.dot_scaled", "tt.extern_elementwise", "tt.elementwise_inline_asm"),
}
_CASTS: Final = {"arith.truncf", "tt.fp_to_fp", "arith.sitofp", "arith.uitofp"}
_READS_BITS: Final = re.compile(r"_as_|nextafter")  # among libdevice's functions
# PTX that does more to a float than float32 arithmetic, whose error the judge allows for.
_PTX_ON_BITS: Final = re.compile(r"\bcvt\.|\.(b|u|s)(8|16|32|64)\b|\.b?f16")
_PTX_ARITHMETIC: Final = re.compile(
    r"(?<![\w.])(?!cvt|mov|selp|abs|neg)[a-z]\w*(\.\w+)*\.b?f(16|32)"
)
_TF32: Final = 0  # of Triton's InputPrecision
_FLOAT_ADD, _INTEGER_EXTREMA = 5, range(6, 10)  # of its RMWOp


def widen_module(module: Module, run: CurrentRun, *, with_sites: bool) -> frozenset[RoundingSite]:
    """Rewrite `module` in place, and return where it rounded.

    `with_sites` puts an operation at each of those places, which hands the value to a `Rounder`.
    What has no float64 form becomes an operation that raises Unsupported if it is reached.
    """
    widener = _Widener(Flow(module), run, with_sites)
    for function in module.functions.values():
        for owner in [function, *function.walk()]:
            for block in (block for region in owner.regions for block in region):
                widener.rewrite(block, is_entry=block is module.entry.regions[0][0])
    widener.retype(module)
    return frozenset(widener.sites)


class _Widener:
    """All types stay as they were until `retype`, so that `rewrite` can read them."""

    def __init__(self, flow: Flow, run: CurrentRun, with_sites: bool) -> None:
        self._run = run
        self._with_sites = with_sites
        self.sites: set[RoundingSite] = set()
        self._native: set[Value] = set()
        self._origins: dict[Value, Value] = {}  # the wide value behind each narrowed one
        self._accumulating = accumulating(flow, _is_narrow)
        self._summed = terms_of_sums(flow)
        # Triton lowers a float's atomic maximum to integer ones on its bits.
        self._has_float_extrema = any(map(_is_float_extremum, flow.operations))

    def retype(self, module: Module) -> None:
        for function in module.functions.values():
            for op in [function, *function.walk()]:
                blocks = (block for region in op.regions for block in region)
                for value in (
                    *op.results,
                    *(argument for block in blocks for argument in block.arguments),
                ):
                    if value.type.element in _FORMATS and value not in self._native:
                        value.type = _widened(value.type)

    def rewrite(self, block: Block, is_entry: bool) -> None:
        operations: list[Operation] = []
        if is_entry and self._with_sites:
            for at, argument in enumerate(block.arguments):
                if argument.type.element in _FORMATS:  # a Python float
                    block.arguments[at] = unrounded = Value(argument.name, argument.type)
                    site = RoundingSite(None, _FORMATS[argument.type.element], Rounded.CAST)
                    operations.append(_operation(ROUND, unrounded, argument, None, site=site))
        for op in block.operations:
            operations += self._rewritten(op)
        for op in operations:
            if op.name in (ROUND, NARROW, WIDEN):
                op.attributes["run"] = self._run
        block.operations = operations

    def _rewritten(self, op: Operation) -> list[Operation]:
        before: list[Operation] = []
        after: list[Operation] = []
        floats = [value for value in (*op.operands, *op.results) if value.type.element in _FORMATS]
        if op.name == "arith.constant" and floats:
            return [op, *self._constant(op)]
        if op.name in ACCESSES:
            self._access(op)
        elif op.name == "tt.dot" or (op.name == "arith.mulf" and op.results[0] in self._summed):
            before = self._product_operands(op)  # `tl.sum(a * b)` is a product too
        elif op.name.endswith(".bitcast") and op.results[0].type.pointee:
            pointees = {op.operands[0].type.pointee, op.results[0].type.pointee}
            if len(pointees) > 1 and pointees & _SHADOWED and not self._has_float_extrema:
                return [_refusal(op, "it casts a pointer to floats to another type")]
        elif op.name == "tt.elementwise_inline_asm" and floats:
            if _PTX_ON_BITS.search(op.attributes["asm_string"]):
                return self._on_bits(op, may_round=True)
            before, after = self._in_float32(op)
        elif op.name.endswith(".bitcast") or _READS_BITS.search(op.attributes.get("symbol", "")):
            return self._on_bits(op, may_round="nextafter" in op.attributes.get("symbol", ""))
        elif op.name == "tt.dot_scaled":
            before = self._narrowed(op, range(2), strict=True)
        if op.name in _ARITHMETIC or op.name in _CASTS:
            rounded = Rounded.CAST if op.name in _CASTS else Rounded.RESULT
            for last in list(after) or [op]:
                is_narrow = last.results[0].type.element != "f32"
                accumulates = is_narrow and op in self._accumulating
                after += self._after(last, Rounded.ACCUMULATOR if accumulates else rounded)
        return [*before, op, *after]

    def _site(self, op: Operation, format_: str, rounded: Rounded) -> RoundingSite:
        self.sites.add(site := RoundingSite(op.source, format_, rounded))
        return site

    def _after(self, op: Operation, rounded: Rounded) -> list[Operation]:
        result = op.results[0]
        if result.type.element not in _FORMATS:
            return []
        site = self._site(op, _FORMATS[result.type.element], rounded)
        if not self._with_sites:
            return []
        op.results[0] = Value(result.name, result.type, op)
        return [_operation(ROUND, op.results[0], result, op, site=site)]

    def _constant(self, op: Operation) -> list[Operation]:
        values = BUILDERS[op.name](op)()
        op.attributes["value"] = as_written(values).tobytes()
        return [] if is_short(values) else self._after(op, Rounded.CONSTANT)

    def _access(self, op: Operation) -> None:
        """Tell `transfers.Site` which memory the access goes to."""
        pointee = op.operands[0].type.pointee
        op.attributes["shadowed"] = pointee in _SHADOWED
        op.attributes["refreshes_shadow"] = _is_float_extremum(op)
        if pointee in _FORMATS and op.attributes.get("atomic_rmw_op") == _FLOAT_ADD:
            rounded = Rounded.RESULT if pointee == "f32" else Rounded.ACCUMULATOR
            site = self._site(op, _FORMATS[pointee], rounded)
            op.attributes["rounds_sum"] = self._run.at_site(site) if self._with_sites else None

    def _product_operands(self, op: Operation) -> list[Operation]:
        added = []
        for at, operand in enumerate(op.operands[:2]):
            element = operand.type.element
            wide = Value(operand.name, _widened(operand.type))
            if element.startswith("f8"):
                added.append(_operation("tt.fp_to_fp", operand, wide, op))
            elif element in _FORMATS:
                is_tf32 = element == "f32" and op.attributes.get("inputPrecision") == _TF32
                site = self._site(op, "tf32" if is_tf32 else _FORMATS[element], Rounded.OPERAND)
                if not self._with_sites:
                    continue
                added.append(_operation(ROUND, operand, wide, op, site=site))
            else:
                continue
            op.operands[at] = wide
        return added

    def _narrowed(self, op: Operation, positions: range, strict: bool) -> list[Operation]:
        added = []
        for at in positions:
            if (operand := op.operands[at]).type.element in _FORMATS:
                op.operands[at] = self._native_value(operand.type)
                self._origins[op.operands[at]] = operand
                site = RoundingSite(op.source, _FORMATS[operand.type.element], Rounded.KEPT)
                narrow = _operation(NARROW, operand, op.operands[at], op, site=site, strict=strict)
                added.append(narrow)
        return added

    def _on_bits(self, op: Operation, may_round: bool) -> list[Operation]:
        """Rewrite an operation that reads a float's bits, or makes a float of bits."""
        before, after = self._narrowed(op, range(len(op.operands)), strict=False), []
        computes = bool(before and _PTX_ARITHMETIC.search(op.attributes.get("asm_string", "")))
        for at, result in enumerate(op.results):
            if result.type.element in _FORMATS:
                op.results[at] = self._native_value(result.type)
                op.results[at].op = op
                site = RoundingSite(op.source, _FORMATS[result.type.element], Rounded.KEPT)
                widen = _operation(
                    WIDEN, op.results[at], result, op, site=site, may_round=may_round
                )
                widen.attributes["computes"] = computes
                origins = [] if computes else self._floats_behind(op)
                widen.operands += [x for x in origins if x.type.shape == result.type.shape]
                after.append(widen)
        return [*before, op, *after]

    def _floats_behind(self, op: Operation) -> list[Value]:
        """The floats whose bits reach `op` through integer arithmetic."""
        found, seen, waiting = [], set[Value](), list(op.operands)
        while waiting:
            value = waiting.pop()
            if value in seen:
                continue
            seen.add(value)
            if value in self._origins:
                found.append(self._origins[value])
            elif value.op is not None and value.op.name not in ACCESSES:
                if value.type.element not in _SHADOWED:
                    waiting += value.op.operands
        return found

    def _in_float32(self, op: Operation) -> tuple[list[Operation], list[Operation]]:
        """The operations to put before and after PTX that does float32 arithmetic."""
        after = []
        for at, result in enumerate(op.results):
            if result.type.element in _FORMATS:
                op.results[at] = self._native_value(result.type)
                op.results[at].op = op
                after.append(_operation("arith.extf", op.results[at], result, op))
        return self._narrowed(op, range(len(op.operands)), strict=False), after

    def _native_value(self, type_: Type) -> Value:
        self._native.add(value := Value("%native", type_))
        return value


@cache
def _widened(type_: Type) -> Type:
    return replace(type_, element="f64")


def _operation(
    name: str, operand: Value, result: Value, beside: Operation | None, **attributes: Any
) -> Operation:
    source = beside.source if beside else None
    result.op = Operation(name, [operand], attributes, [], [result], [], source)
    return result.op


def _refusal(op: Operation, reason: str) -> Operation:
    op.name, op.attributes = REFUSE, {"reason": reason}
    return op


def _is_narrow(op: Operation) -> bool:
    rounds = op.name in _ARITHMETIC or op.name in _CASTS
    return rounds and op.results[0].type.element in ("f16", "bf16")


def _is_float_extremum(op: Operation) -> bool:
    if op.name != "tt.atomic_rmw" or op.attributes["atomic_rmw_op"] not in _INTEGER_EXTREMA:
        return False
    cast = op.operands[1].op
    return bool(cast and cast.name.endswith(".bitcast") and cast.operands[0].type.element == "f32")
