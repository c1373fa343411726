"""What the decoders share: an instruction's modifiers, and the modes that handlers are given."""

from collections.abc import Callable, Collection, Sequence
from enum import IntEnum, IntFlag
from typing import Final

from kernelgauge.engines.ptx.decode.emitter import Emitter, WordSlot
from kernelgauge.engines.ptx.syntax import TYPE_SIZES, PtxOperand, Statement
from kernelgauge.model.errors import Unsupported

INTEGER_TYPES: Final = ("u16", "u32", "u64", "s16", "s32", "s64")
BIT_TYPES: Final = ("b16", "b32", "b64")
FLOAT_TYPES: Final = ("f32", "f64", "f16", "bf16", "f16x2", "bf16x2")
DIRECTIONS: Final = {"rn": 0, "rz": 1, "rm": 2, "rp": 3, "rna": 4}


class FloatFormat(IntEnum):
    """`Format` in `native/compute/formats.h`, under PTX's names."""

    F32 = 0
    F16 = 1
    BF16 = 2
    TF32 = 3
    F64 = 4
    E4M3 = 5
    E5M2 = 6


class FloatFlag(IntFlag):
    """As in `native/compute/floats.h`."""

    NONE = 0
    PAIRS = 1
    FLUSHES_SOURCES = 2
    FLUSHES_RESULT = 4
    CLAMPS_TO_UNIT = 8
    CLAMPS_NEGATIVE = 16
    CLAMPS_TO_FINITE = 32


_FLAGS: Final = {
    "ftz": FloatFlag.FLUSHES_SOURCES | FloatFlag.FLUSHES_RESULT,
    "sat": FloatFlag.CLAMPS_TO_UNIT,
    "relu": FloatFlag.CLAMPS_NEGATIVE,
    "satfinite": FloatFlag.CLAMPS_TO_FINITE,
}


class Form:
    """A statement, whose modifiers a decoder takes one by one. Any that is left is unsupported."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.opcode = statement.opcode
        self.left = list(statement.modifiers)

    def unsupported(self) -> Unsupported:
        return Unsupported(
            f"the emulator does not run the PTX instruction {self.statement.mnemonic}"
        )

    def take(self, choices: Collection[str]) -> str | None:
        """Remove and return the first modifier that is one of these."""
        found = next((modifier for modifier in self.left if modifier in choices), None)
        if found is not None:
            self.left.remove(found)
        return found

    def has(self, modifier: str) -> bool:
        return self.take((modifier,)) is not None

    def require(self, choices: Collection[str]) -> str:
        if (found := self.take(choices)) is None:
            raise self.unsupported()
        return found

    def float_flags(self, *modifiers: str) -> FloatFlag:
        flags = FloatFlag.NONE
        for modifier in modifiers:
            if self.has(modifier):
                flags |= _FLAGS[modifier]
        return flags

    def operands(self, count: int) -> tuple[PtxOperand, ...]:
        if len(self.statement.operands) != count:
            raise self.unsupported()
        return self.statement.operands

    def slots(self, out: Emitter, result: str, *sources: str) -> list[WordSlot]:
        """The result and then the sources, which have these types."""
        first, *others = self.operands(1 + len(sources))
        read = [out.source(operand, type_) for operand, type_ in zip(others, sources, strict=True)]
        return [out.result(first, result), *read]

    def emit(
        self, out: Emitter, handler: str, types: Sequence[str], mode: int = 0, immediate: int = 0
    ) -> None:
        """Emit one instruction on the operands as they are."""
        result, *sources = self.slots(out, *types)
        out.emit(handler, [result], sources, mode=mode, immediate=immediate)


FormDecoder = Callable[[Form, Emitter], None]

DECODERS: Final[dict[str, Callable[[Statement, Emitter], None]]] = {}
_FOR_FLOATS: Final[dict[str, FormDecoder]] = {}
_FOR_OTHERS: Final[dict[str, FormDecoder]] = {}


def _decode(statement: Statement, out: Emitter) -> None:
    form = Form(statement)
    decoder = _FOR_OTHERS.get(form.opcode)
    if any(modifier in FLOAT_TYPES for modifier in form.left):
        decoder = _FOR_FLOATS.get(form.opcode, decoder)
    if decoder is None:
        raise form.unsupported()
    decoder(form, out)
    if form.left:
        raise form.unsupported()


def decodes(opcodes: str, *, of_floats: bool = False) -> Callable[[FormDecoder], FormDecoder]:
    """Register a decoder. With `of_floats`, it gets only the forms that name a type of float."""

    def register(decoder: FormDecoder) -> FormDecoder:
        for opcode in opcodes.split():
            (_FOR_FLOATS if of_floats else _FOR_OTHERS)[opcode] = decoder
            DECODERS[opcode] = _decode
        return decoder

    return register


def width_of(type_: str) -> int:
    return 8 * TYPE_SIZES[type_]


def unsigned(type_: str) -> str:
    return f"u{width_of(type_)}"


def computed(
    out: Emitter, handler: str, type_: str, *sources: WordSlot, mode: int = 0, immediate: int = 0
) -> WordSlot:
    """Emit an instruction whose result is a new temporary of that type."""
    result = out.temporary(type_)
    out.emit(handler, [result], list(sources), mode=mode, immediate=immediate)
    return result


def format_of(type_: str) -> FloatFormat:
    return FloatFormat[type_.removesuffix("x2").upper()]


def float_mode(
    result: str, source: str | None = None, direction: str = "rn", flags: FloatFlag = FloatFlag.NONE
) -> int:
    """`FloatMode` in `native/compute/floats.h`. The source's type is the result's by default."""
    if result.endswith("x2"):
        flags |= FloatFlag.PAIRS
    fields = format_of(result), format_of(source or result), DIRECTIONS[direction], flags
    return int.from_bytes(bytes(fields), "little")


def packed_mode(
    width: int, a: str, b: str, result: str = "u", *, saturates: bool = False, adds: bool = False
) -> int:
    """`PackedMode` in `native/compute/packed_integers.h`. Of the types, only the signs count."""
    facts = a[0] == "s", b[0] == "s", result[0] == "s", saturates, adds
    return width | sum(1 << 8 + bit for bit, holds in enumerate(facts) if holds)
