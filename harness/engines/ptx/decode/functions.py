"""Decodes a kernel's statements with their control flow, and inlines the functions that it calls.

What cannot be decoded becomes a step that stops the launch, and so matters only if it is reached.
"""

from collections.abc import Sequence
from typing import Final

from kernelgauge.engines.ptx.decode import atomics, collectives, compute, transfers
from kernelgauge.engines.ptx.decode.emitter import Decoder, Emitter, items_of
from kernelgauge.engines.ptx.decode.scope import (
    Binding,
    FunctionScope,
    KernelParameter,
    parameter_offsets,
)
from kernelgauge.engines.ptx.decode.steps import JumpTarget, KernelDraft, WordSlot
from kernelgauge.engines.ptx.library import demangle
from kernelgauge.engines.ptx.names import frames_of, is_users_line, line_to_blame
from kernelgauge.engines.ptx.records import InstructionFlag, Problem
from kernelgauge.engines.ptx.syntax import (
    IntegerLiteral,
    OperandGroup,
    ParsedModule,
    PtxFunction,
    PtxOperand,
    PtxSyntaxError,
    Statement,
    Symbol,
    Variable,
)
from kernelgauge.engines.ptx.variables import ModuleVariables
from kernelgauge.model.errors import Unsupported

_MOST_STEPS: Final = 1 << 19
_MOST_STEPS_FOR_RECURSION: Final = 1 << 15
_DEEPEST_RECURSION: Final = 32


def decode_kernel(
    function: PtxFunction, module: ParsedModule, variables: ModuleVariables
) -> KernelDraft:
    *offsets, end = parameter_offsets(function.parameters)
    out = Emitter(module, variables, end)
    assert function.body is not None
    scope = FunctionScope(function, function.body)
    for parameter, offset in zip(function.parameters, offsets, strict=True):
        scope.bindings[parameter.name] = KernelParameter(offset)
    _Inliner(out).decode(scope)
    out.guard = (0, 0)
    out.emit("machine.exit", [], [])
    return out.draft


class _Inliner:
    def __init__(self, out: Emitter) -> None:
        self._out = out
        self._decoders: dict[str, Decoder] = {
            **compute.DECODERS,
            **transfers.DECODERS,
            **atomics.DECODERS,
            **collectives.DECODERS,
            "bra": _branch,
            "brx": _branch_by_index,
            "ret": _return,
            "exit": _exit,
            "trap": _trap,
            "brkpt": _trap,
            "call": self._call,
        }

    def decode(self, scope: FunctionScope) -> None:
        out, body, location = self._out, scope.body, None
        labels: dict[int, list[JumpTarget]] = {}
        for name, at in body.labels.items():
            scope.labels[name] = JumpTarget()
            labels.setdefault(at, []).append(scope.labels[name])
        frames, line = scope.call_frames, out.line
        for at, statement in enumerate(body.statements):
            for target in labels.pop(at, ()):
                out.place(target)
            if statement.location is not location:
                location = statement.location
                # Code that belongs to no line counts as part of the line before it.
                if own := frames_of(location, out.module.files):
                    frames = [*own, *scope.call_frames]
                    line = line_to_blame(frames)
                    out.draft.call_lines.update(filter(is_users_line, frames[1:]))
            out.scope, out.line, out.frames = scope, line, frames
            self._decode_statement(statement)
        for target in (*labels.get(len(body.statements), ()), scope.end):
            out.place(target)

    def _decode_statement(self, statement: Statement) -> None:
        out = self._out
        try:
            out.begin(statement)
            if statement.opcode == "cp" and statement.modifiers[1:3] == ("mbarrier", "arrive"):
                atomics.arrive_after_copies(statement, out)
            elif statement.opcode in ("div", "rem"):
                self._decode_division(statement)
            else:
                self._decoders[statement.opcode](statement, out)
            out.end()
        except Unsupported as error:
            _refuse(out, error.message)
        except PtxSyntaxError:
            raise
        except (LookupError, ValueError, ArithmeticError):
            _refuse(out, "")  # Its opcode, its modifiers or its operands are of an unknown form.

    def _decode_division(self, statement: Statement) -> None:
        """An integer divided by zero is unspecified, and so is treated as unwritten."""
        out, type_ = self._out, statement.modifiers[-1]
        result, _, divisor = statement.operands
        is_safe = isinstance(divisor, IntegerLiteral) and divisor.value != 0
        if is_safe or not type_.startswith(("s", "u")):
            self._decoders[statement.opcode](statement, out)
            return
        copy = out.temporary(type_)
        out.emit("machine.move", [copy], [out.source(divisor, type_)])
        self._decoders[statement.opcode](statement, out)
        out.emit("machine.mark_zero_divisors", [out.result(result, type_)], [copy], copy.bits)

    def _call(self, statement: Statement, out: Emitter) -> None:
        operands = list(statement.operands)
        results = items_of(operands.pop(0)) if isinstance(operands[0], OperandGroup) else ()
        callee, *rest = operands
        arguments = items_of(rest[0]) if rest and isinstance(rest[0], OperandGroup) else ()
        given = [_bind(operand, out) for operand in (*results, *arguments)]
        if not isinstance(callee, Symbol):
            raise Unsupported("")
        function = out.module.functions.get(callee.name)
        if function is not None and function.parse_body is None:
            _call_library(callee.name, given[: len(results)], given[len(results) :], out)
            return
        after = JumpTarget()
        if statement.guard is not None:
            word, flags = out.guard
            out.guard = (word, int(flags ^ InstructionFlag.NEGATED))
            out.jump(after)
            out.guard = (0, 0)
        if function is not None:
            self._inline(function, given)
        else:
            self._call_through(callee, given, len(results), after)
        out.place(after)

    def _call_through(
        self, pointer: Symbol, given: list[Binding], result_count: int, after: JumpTarget
    ) -> None:
        """Compare the pointer with each function that it could point to."""
        out = self._out
        for function in out.module.functions.values():
            counts = (len(function.results), len(function.results) + len(function.parameters))
            if function.is_kernel or function.parse_body is None:
                continue
            if counts != (result_count, len(given)) or not _fit(function, given):
                continue
            other = JumpTarget()
            address = out.constant(out.variables.function_address(function.name), "u64")
            _jump_unless_equal(out.source(pointer, "u64"), address, other, out)
            self._inline(function, given)
            out.jump(after)
            out.place(other)
        _refuse(out, "it calls through a pointer to none of the module's functions")

    def _inline(self, function: PtxFunction, given: list[Binding]) -> None:
        out = self._out
        caller, frames, statement, line = out.scope, out.frames, out.statement, out.line
        depth, size = caller.depth_of(function), len(out.draft.steps)
        if depth == _DEEPEST_RECURSION or (depth > 0 and size > _MOST_STEPS_FOR_RECURSION):
            return _refuse(out, f"{demangle(function.name)} recurses too deeply")
        if size > _MOST_STEPS:
            return _refuse(out, "its calls make too much code")
        if function.body is None or not _fit(function, given):
            return _refuse(out, "")
        scope = FunctionScope(function, function.body, caller, frames)
        for variable, binding in zip(_signature(function), given, strict=True):
            scope.bindings[variable.name] = binding
        # A function may change a parameter that it has in a register, and its caller's must stay.
        for variable in function.parameters:
            if variable.space == "reg" and isinstance(
                held := scope.bindings[variable.name], WordSlot
            ):
                copy = scope.bindings[variable.name] = out.temporary(variable.type)
                out.emit("machine.move", [copy], [WordSlot(held.word, copy.bits)])
        self.decode(scope)
        out.scope, out.frames, out.statement, out.line = caller, frames, statement, line
        out.guard = (0, 0)


def _signature(function: PtxFunction) -> tuple[Variable, ...]:
    return (*function.results, *function.parameters)


def _fit(function: PtxFunction, given: Sequence[Binding]) -> bool:
    variables = _signature(function)
    if len(variables) != len(given):
        return False
    for variable, binding in zip(variables, given, strict=True):
        if isinstance(binding, WordSlot) != (variable.count == 1):
            return False
        if isinstance(binding, WordSlot) and max(binding.bits, 32) < 8 * variable.size:
            return False
    return True


def _bind(operand: PtxOperand, out: Emitter) -> Binding:
    binding = out.binding(operand.name) if isinstance(operand, Symbol) else None
    return binding if binding is not None else out.source(operand, "b64")


def _call_library(
    name: str, results: list[Binding], arguments: list[Binding], out: Emitter
) -> None:
    outputs = [binding for binding in results if isinstance(binding, WordSlot)]
    inputs = [binding for binding in arguments if isinstance(binding, WordSlot)]
    if len(outputs) + len(inputs) == len(results) + len(arguments):
        if name == "__assertfail":
            out.emit("machine.fail_assertion", [], [inputs[0]])
            return
        if name == "vprintf":
            out.emit("machine.print", [], [inputs[0], inputs[1]])
            for result in outputs:
                out.emit("machine.move", [result], [out.draft.constant(0, result.bits)])
            return
        if compute.decode_library_call(name, outputs, inputs, out):
            return
    raise Unsupported(f"it calls {demangle(name)}")


def _refuse(out: Emitter, reason: str) -> None:
    step = out.draft.steps[out.emit("machine.stop", [], [], Problem.NOT_SUPPORTED)]
    step.refusal = reason


def _jump_unless_equal(left: WordSlot, right: WordSlot, target: JumpTarget, out: Emitter) -> None:
    differs, guard = out.temporary("pred"), out.guard
    out.emit("machine.differ", [differs], [left, right])
    out.guard = (differs.word, int(InstructionFlag.GUARDED))
    out.jump(target)
    out.guard = guard


def _label(operand: PtxOperand, out: Emitter) -> JumpTarget:
    return out.scope.labels[operand.name if isinstance(operand, Symbol) else ""]


def _branch(statement: Statement, out: Emitter) -> None:
    out.jump(_label(statement.operands[0], out))


def _branch_by_index(statement: Statement, out: Emitter) -> None:
    index, table = statement.operands
    if statement.guard is not None or not isinstance(table, Symbol):
        raise Unsupported("")
    targets = [out.scope.labels[name] for name in out.scope.body.branch_targets[table.name]]
    for number, target in enumerate(targets):
        other = JumpTarget()
        _jump_unless_equal(out.source(index, "u32"), out.constant(number, "u32"), other, out)
        out.jump(target)
        out.place(other)
    out.emit("machine.stop", [], [], Problem.BAD_OPERAND)


def _return(statement: Statement, out: Emitter) -> None:
    if out.scope.caller is None:
        _exit(statement, out)
    else:
        out.jump(out.scope.end)


def _exit(statement: Statement, out: Emitter) -> None:
    out.emit("machine.exit", [], [])


def _trap(statement: Statement, out: Emitter) -> None:
    out.emit("machine.stop", [], [], Problem.TRAP)
