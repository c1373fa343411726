"""What a decoder works with: it turns operands into slots, and emits steps."""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from kernelgauge.engines.ptx.decode.scope import Binding, FunctionScope, InArray, KernelParameter
from kernelgauge.engines.ptx.decode.special import (
    PARAMETERS_ADDRESS,
    SPECIAL_REGISTERS,
    SpecialRegister,
)
from kernelgauge.engines.ptx.decode.steps import (
    ZERO,
    ArrayFacts,
    DecodedStep,
    JumpTarget,
    KernelDraft,
    WordSlot,
)
from kernelgauge.engines.ptx.library import handler_numbers
from kernelgauge.engines.ptx.records import MOST_OPERANDS, AccessMode, InstructionFlag
from kernelgauge.engines.ptx.syntax import (
    TYPE_SIZES,
    FloatLiteral,
    IntegerLiteral,
    MemoryOperand,
    OperandGroup,
    ParsedModule,
    PtxOperand,
    Statement,
    Symbol,
    Variable,
)
from kernelgauge.engines.ptx.variables import ModuleVariables, literal_bits
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SourceLine

__all__ = ["Decoder", "Emitter", "WordSlot"]

_WHOLE_WARP: Final = int(InstructionFlag.WHOLE_WARP)
_WINDOW_SPACES: Final = ("shared", "local")


def bits_of(type_: str) -> int:
    return 1 if type_ == "pred" else 8 * TYPE_SIZES[type_]


def access_mode(type_: str) -> int:
    """The bits of a memory instruction's mode that its type decides."""
    size = TYPE_SIZES[type_].bit_length() - 1
    return size | AccessMode.SIGNED if type_.startswith("s") else size


class Location(NamedTuple):
    """The address of an access."""

    base: WordSlot
    offset: int
    in_window: bool  # whether it is an address of shared or local memory, which has 32 bits


class Emitter:
    """The decoder sets `scope`, and calls `begin` and `end` around each statement."""

    scope: FunctionScope

    def __init__(
        self, module: ParsedModule, variables: ModuleVariables, parameter_bytes: int
    ) -> None:
        self.module = module
        self.variables = variables
        self.parameter_bytes = parameter_bytes
        self.draft = KernelDraft()
        self.carry = self.draft.new_slot(1)
        self.line: SourceLine | None = None
        self.frames: list[SourceLine] = []
        self.statement: Statement | None = None
        self.guard = (0, 0)  # its word, and its flags
        self._handlers = handler_numbers()
        self._waiting_targets: list[JumpTarget] = []
        self._extensions: list[tuple[WordSlot, bool]] = []
        self._shared: dict[object, InArray] = {}
        self._specials: dict[tuple[int, int], WordSlot] = {}

    def begin(self, statement: Statement) -> None:
        self.statement, self.guard = statement, (0, 0)
        self._extensions.clear()
        if statement.guard is not None:
            flags = InstructionFlag.GUARDED
            if statement.guard.negated:
                flags |= InstructionFlag.NEGATED
            self.guard = (self.source(Symbol(statement.guard.name), "pred").word, int(flags))

    def end(self) -> None:
        """Fill the high words of 64-bit registers that the statement gave narrower values."""
        for register, is_signed in self._extensions:
            low, high = WordSlot(register.word, 32), WordSlot(register.word + 1, 32)
            if is_signed:
                self.emit("machine.sign_of", [high], [low])
            else:
                self.emit("machine.move", [high], [ZERO])
        self._extensions.clear()

    def place(self, target: JumpTarget) -> None:
        self._waiting_targets.append(target)

    def emit(
        self,
        handler: str,
        results: Sequence[WordSlot],
        sources: Sequence[WordSlot],
        mode: int = 0,
        immediate: int = 0,
        whole_warp: bool = False,
    ) -> int:
        """Returns the step's place in `draft.steps`."""
        if handler not in self._handlers or len(results) + len(sources) > MOST_OPERANDS:
            raise Unsupported("")
        guard, flags = self.guard
        if whole_warp:
            flags |= _WHOLE_WARP
        step = DecodedStep(handler, [*results], [*sources], mode, immediate, flags, guard)
        step.statement, step.source, step.frames = self.statement, self.line, self.frames
        while self._waiting_targets:
            self._waiting_targets.pop().step = step
        self.draft.steps.append(step)
        return len(self.draft.steps) - 1

    def jump(self, target: JumpTarget) -> None:
        self.draft.steps[self.emit("machine.branch", [], [])].target = target

    def temporary(self, type_: str) -> WordSlot:
        return self.draft.new_slot(bits_of(type_))

    def constant(self, bits: int, type_: str) -> WordSlot:
        return self.draft.constant(bits, bits_of(type_))

    def binding(self, name: str) -> Binding | None:
        """None for a variable in global memory, a function, or a name that is not declared."""
        scope = self.scope
        if name not in scope.bindings:
            if name in scope.body.registers:
                scope.bindings[name] = self.temporary(scope.body.registers[name])
            elif variable := scope.body.variables.get(name):
                scope.bindings[name] = self._allocate(variable, (scope.function, name))
            elif (variable := self.module.variables.get(name)) and variable.space == "shared":
                scope.bindings[name] = self._allocate(variable, name)
        return scope.bindings.get(name)

    def _allocate(self, variable: Variable, identity: object) -> Binding:
        if variable.space == "param" and variable.count == 1:
            return self.temporary(variable.type)
        if variable.space not in (*_WINDOW_SPACES, "param"):
            raise Unsupported(f"it declares a variable of the space {variable.space} in a function")
        if variable.space != "shared":
            array = ArrayFacts(variable.name, False, variable.size)
            return InArray(self.draft.new_array(array))
        # All extern arrays are the same memory.
        identity = None if variable.is_extern else identity
        if identity not in self._shared:
            size = None if variable.is_extern else variable.size
            array = ArrayFacts(variable.name, True, size)
            self._shared[identity] = InArray(self.draft.new_array(array))
        return self._shared[identity]

    def source(self, operand: PtxOperand, type_: str) -> WordSlot:
        bits = bits_of(type_)
        if isinstance(operand, IntegerLiteral | FloatLiteral):
            value = literal_bits(operand, type_)
            if bits == 1:
                value = int(value != 0)
            return self.draft.constant(value, bits, is_float=isinstance(operand, FloatLiteral))
        if not isinstance(operand, Symbol):
            raise Unsupported("")
        slot = self._value_of(operand)
        if slot.bits < bits or (slot.bits == 1) != (bits == 1):
            raise Unsupported(f"{operand.name} does not have the type {type_}")
        if operand.negated:
            negation = self.temporary("pred")
            self.emit("machine.negate", [negation], [slot])
            return negation
        return WordSlot(slot.word, bits)

    def _value_of(self, symbol: Symbol) -> WordSlot:
        binding = self.binding(symbol.name)
        if isinstance(binding, WordSlot):
            if self.scope.is_in_parameter_space(symbol.name):
                raise Unsupported("it takes the address of a function's parameter")
            return binding
        if isinstance(binding, InArray):
            return self.constant(binding.address + symbol.offset, "u64")
        if isinstance(binding, KernelParameter):
            address = self.temporary("u64")
            offset = self.constant(binding.offset + symbol.offset, "u64")
            self.emit("add.u64", [address], [self.special(PARAMETERS_ADDRESS), offset])
            return address
        if symbol.name in SPECIAL_REGISTERS:
            return self.special(SPECIAL_REGISTERS[symbol.name])
        if symbol.name in self.module.functions:
            return self.constant(self.variables.function_address(symbol.name), "u64")
        if symbol.name not in self.module.variables:
            raise Unsupported(f"it reads {symbol.name}")
        start = self.variables.pointer(symbol.name).buffer.address
        address = self.temporary("u64")
        self.emit("machine.address", [address], [self.constant(start + symbol.offset, "u64")])
        return address

    def special(self, register: SpecialRegister) -> WordSlot:
        key = (register.which, register.detail)
        if register.varies:
            slot = self.temporary("u64")
            self.emit("machine.special", [slot], [], *key)
        elif key in self._specials:
            slot = self._specials[key]
        else:
            slot = self._specials[key] = self.temporary("u64")
            self.draft.prologue.append(DecodedStep("machine.special", [slot], [], *key))
        return WordSlot(slot.word + register.word, 64 - 32 * register.word)

    def result(self, operand: PtxOperand, type_: str) -> WordSlot:
        if not isinstance(operand, Symbol):
            raise Unsupported("")
        if operand.name == "_":
            return self.temporary(type_)
        register, bits = self.binding(operand.name), bits_of(type_)
        if not isinstance(register, WordSlot) or register.bits < bits:
            raise Unsupported(f"{operand.name} is not a register of the type {type_}")
        if register.bits == 64 and bits < 64:
            self._extensions.append((register, type_.startswith("s")))
        return WordSlot(register.word, bits)

    def sources(self, operand: PtxOperand, type_: str) -> list[WordSlot]:
        return [self.source(item, type_) for item in items_of(operand)]

    def results(self, operand: PtxOperand, type_: str) -> list[WordSlot]:
        return [self.result(item, type_) for item in items_of(operand)]

    def location(self, operand: PtxOperand, space: str | None) -> Location:
        """Where `[base+offset]` is. A space of None is generic."""
        if not isinstance(operand, MemoryOperand) or operand.rest:
            raise Unsupported("")
        if operand.base is None:
            return Location(WordSlot(ZERO.word, 64), operand.offset, space in _WINDOW_SPACES)
        in_window = space in _WINDOW_SPACES or isinstance(self.binding(operand.base), InArray)
        base = self.source(Symbol(operand.base), "u32" if in_window else "u64")
        return Location(base, operand.offset, in_window)

    def access(
        self,
        handler: str,
        results: list[WordSlot],
        location: Location,
        rest: list[WordSlot],
        mode: int,
    ) -> DecodedStep:
        """Emit a step whose sources are an address, its origin, and the rest."""
        if location.in_window:
            mode |= AccessMode.IN_WINDOW
        sources = [location.base, ZERO, *rest]
        step = self.draft.steps[self.emit(handler, results, sources, mode, location.offset)]
        step.addresses = () if location.in_window else (0,)
        return step

    def load(self, space: str | None, type_: str, address: WordSlot, offset: int) -> WordSlot:
        value, location = self.temporary(type_), Location(address, offset, space in _WINDOW_SPACES)
        self.access("machine.load", [value], location, [], access_mode(type_) | AccessMode.READS)
        return value

    def store(
        self, space: str | None, type_: str, address: WordSlot, offset: int, value: WordSlot
    ) -> None:
        location = Location(address, offset, space in _WINDOW_SPACES)
        self.access("machine.store", [], location, [value], access_mode(type_) | AccessMode.WRITES)

    def load_rows(self, operand: PtxOperand, space: str | None, rows: int) -> list[WordSlot]:
        """For ldmatrix: each lane below `rows` loads 16 bytes."""
        words = [self.temporary("b32") for _ in range(4)]
        location, count = self.location(operand, space), self.constant(rows, "u32")
        mode = access_mode("b32") | AccessMode.READS
        self.access("machine.load_rows", words, location, [count], mode).flags |= _WHOLE_WARP
        return words


def items_of(operand: PtxOperand) -> tuple[PtxOperand, ...]:
    return operand.items if isinstance(operand, OperandGroup) else (operand,)


Decoder = Callable[[Statement, Emitter], None]
"""It raises Unsupported for a form that it lacks, with a reason or with an empty message."""
