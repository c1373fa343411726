"""What each step does to an integer that may have wrapped, and what a survey needs to run it."""

from collections import defaultdict
from typing import Final

from kernelgauge.engines.ptx.decode.program import PtxProgram
from kernelgauge.engines.ptx.decode.special import Special
from kernelgauge.engines.ptx.decode.steps import DecodedStep, WordSlot
from kernelgauge.engines.ptx.dry.graph import is_guarded
from kernelgauge.engines.ptx.dry.records import WrapRole
from kernelgauge.engines.ptx.records import AccessMode, InstructionFlag

_ACCESSES: Final = ("machine.load", "machine.store", "machine.atomic", "machine.start_copy")
_EQUALITIES: Final = (2, 5)  # the immediates of `setp.eq` and `setp.ne`
# An odd factor this large is no stride, but belongs to a hash or a generator of random numbers.
_LEAST_HASH_FACTOR: Final = 1 << 20
_LARGEST_ALIGNMENT: Final = 1 << 16
_READ_EITHER: Final = ("setp", "min", "max", "mul.wide", "extend.64")
_READ_SIGNED: Final = ("div", "rem", "shr", "abs", "mul.hi")
_BY_HANDLER: Final = {
    "add.u32": WrapRole.SUM,
    "sub.u32": WrapRole.DIFFERENCE,
    "or.u32": WrapRole.UNION,
    "shl.u32": WrapRole.LEFT_SHIFT,
    "machine.mark_zero_divisors": WrapRole.DIVISOR_TEST,
    **dict.fromkeys(("mul.lo.u32", "mad.lo.u32"), WrapRole.PRODUCT),
    **dict.fromkeys(("selp.u32", "selp.u64"), WrapRole.SELECTION),
    **dict.fromkeys(("extend.32.u32", "extend.32.s32"), WrapRole.COPY),
    **dict.fromkeys(("div.u32", "mul.hi.u32"), WrapRole.UNSIGNED_PART),
    **dict.fromkeys(("and.u32", "xor.u64", "shr.u32", "rem.u32", "prmt"), WrapRole.MODULAR),
    **dict.fromkeys(("xor.u32", "lop3", "shf.l", "shf.r"), WrapRole.SCRAMBLING),
    **{f"{name}.s32": WrapRole.READS_SIGNED for name in (*_READ_EITHER, *_READ_SIGNED)},
    **{f"{name}.u32": WrapRole.READS_UNSIGNED for name in _READ_EITHER},
    **dict.fromkeys(("machine.barrier", "machine.load_rows"), WrapRole.UNKNOWABLE),
}


def _modifiers(step: DecodedStep) -> tuple[str, ...]:
    return step.statement.modifiers if step.statement else ()


def is_in_shared_memory(step: DecodedStep) -> bool:
    return step.handler != "machine.start_copy" and any(
        name.startswith("shared") for name in _modifiers(step)
    )


def may_be_global(step: DecodedStep) -> bool:
    return step.handler in _ACCESSES and bool(step.addresses)


def may_be_local(step: DecodedStep) -> bool:
    spaces = {"global", "const"}.intersection(_modifiers(step))
    is_transfer = step.handler in ("machine.load", "machine.store") and step.parameter is None
    return is_transfer and not spaces and not is_in_shared_memory(step)


def reads_memory(step: DecodedStep) -> bool:
    return bool(step.mode & AccessMode.READS) or step.handler == "machine.start_copy"


def writes_memory(step: DecodedStep) -> bool:
    return bool(step.mode & AccessMode.WRITES)


def guard_of(step: DecodedStep) -> list[WordSlot]:
    return [WordSlot(step.guard, 1)] if is_guarded(step) else []


def place_of(step: DecodedStep) -> list[WordSlot]:
    """What decides where an access goes, and whether it is made."""
    is_copy = step.handler == "machine.start_copy"
    return [*(step.sources[2:5] if is_copy else step.sources[:2]), *guard_of(step)]


def is_comparison(step: DecodedStep) -> bool:
    opcode, _, type_ = step.handler.partition(".")
    return opcode in ("setp", "min", "max") and type_ in ("s32", "u32", "s64", "u64")


def is_equality(step: DecodedStep) -> bool:
    return step.handler.startswith("setp.") and step.immediate in _EQUALITIES


class StepRoles:
    def __init__(self, program: PtxProgram) -> None:
        rows = program.constants
        self._constants = dict(zip(rows["word"].tolist(), rows["bits"].tolist(), strict=True))
        self._readers: dict[int, list[DecodedStep]] = defaultdict(list)
        for step in program.steps:
            for slot in step.sources:
                self._readers[slot.word].append(step)

    def constant(self, slot: WordSlot) -> int | None:
        """The low word of a constant, with its sign."""
        bits = self._constants.get(slot.word)
        return None if bits is None else (bits + 2**31) % 2**32 - 2**31

    def inputs(self, step: DecodedStep) -> list[WordSlot]:
        """The registers that a survey needs in order to run the step."""
        role = self.of(step)
        if role is WrapRole.UNKNOWABLE:
            return guard_of(step)
        if role is WrapRole.ACCESS:
            return place_of(step)
        quotient = step.results if role is WrapRole.DIVISOR_TEST else []
        return [*step.sources, *quotient, *guard_of(step)]

    def of(self, step: DecodedStep) -> WrapRole:
        handler = step.handler
        if handler in _ACCESSES:
            is_opaque = is_in_shared_memory(step) or (
                handler == "machine.atomic" and step.mode & AccessMode.IN_WINDOW
            )
            return WrapRole.UNKNOWABLE if is_opaque else WrapRole.ACCESS
        is_clock = handler == "machine.special" and step.mode == Special.CLOCK
        if is_clock or step.flags & int(InstructionFlag.WHOLE_WARP):
            return WrapRole.UNKNOWABLE
        if handler == "machine.move":
            is_whole = len(step.results) == len(step.sources) == 1
            return WrapRole.COPY if is_whole else WrapRole.PLAIN
        if handler in ("and.u32", "or.u32", "xor.u32") and step.results[0].bits == 1:
            logic = {"and.u32": WrapRole.BOTH, "or.u32": WrapRole.EITHER}
            return logic.get(handler, WrapRole.PLAIN)
        if is_equality(step):
            return WrapRole.PLAIN
        return self._of_idiom(step) or _BY_HANDLER.get(handler, WrapRole.PLAIN)

    def _of_idiom(self, step: DecodedStep) -> WrapRole | None:
        if len(step.sources) < 2 or not step.results:
            return None
        handler, constant = step.handler, self.constant(step.sources[1])
        readers = {reader.handler for reader in self._readers[step.results[0].word]}
        if handler == "mul.wide.u32" and "shr.u64" in readers:  # a division by a constant
            return WrapRole.UNSIGNED_PART
        if constant is None:
            return None
        if handler in ("mul.lo.u32", "mad.lo.u32"):
            if constant % 2 and abs(constant) >= _LEAST_HASH_FACTOR:
                return WrapRole.SCRAMBLING
        elif handler == "xor.u32":  # It negates, or picks a neighbour.
            return WrapRole.MODULAR
        elif handler == "and.u32" and -_LARGEST_ALIGNMENT <= constant < 0:
            return WrapRole.ALIGNING
        elif handler == "shl.u64" and constant == 32 and "shr.s64" in readers:
            return WrapRole.READS_SIGNED
        return None
