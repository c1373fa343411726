"""Moves, loads, stores, conversions of addresses, and cp.async."""

from typing import Final

from kernelgauge.engines.ptx.decode.emitter import (
    Decoder,
    Emitter,
    access_mode,
    bits_of,
)
from kernelgauge.engines.ptx.decode.scope import KernelParameter
from kernelgauge.engines.ptx.decode.special import PARAMETERS_ADDRESS
from kernelgauge.engines.ptx.decode.steps import ZERO, DecodedStep, WordSlot
from kernelgauge.engines.ptx.records import WINDOW, AccessMode
from kernelgauge.engines.ptx.syntax import (
    TYPE_SIZES,
    IntegerLiteral,
    MemoryOperand,
    OperandGroup,
    PtxOperand,
    Statement,
    Symbol,
)
from kernelgauge.model.errors import Unsupported

_SPACES: Final = {
    **{name: name for name in ("global", "shared", "local", "const", "param")},
    "shared::cta": "shared",
    "param::entry": "param",
    "param::func": "param",
}
_ORDERS: Final = {
    "weak": 0,
    "volatile": AccessMode.VOLATILE,
    "replicated": AccessMode.REPLICATED,  # This is no PTX: a front end may add it to a store.
    "relaxed": AccessMode.ATOMIC,
    "acquire": AccessMode.ATOMIC | AccessMode.OBSERVES,
    "release": AccessMode.ATOMIC | AccessMode.RELEASES,
    "acq_rel": AccessMode.ATOMIC | AccessMode.OBSERVES | AccessMode.RELEASES,
    "cta": AccessMode.BLOCK_SCOPE,
    "gpu": 0,
    "sys": 0,
}
# These change only how fast an access is, or are dealt with by the instruction's own decoder.
_HINTS: Final = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "v2", "v4", "v8", "noftz")
_SPACE_NUMBERS: Final = {"global": 0, "shared": 1, "local": 2}


def space_of(statement: Statement) -> str | None:
    return next((_SPACES[name] for name in statement.modifiers if name in _SPACES), None)


def type_of(statement: Statement) -> str:
    return [name for name in statement.modifiers if name in TYPE_SIZES][-1]


def ordering_of(statement: Statement, *own_modifiers: str) -> int:
    """The mode's bits for the order and the scope. Any unknown modifier is unsupported."""
    mode = 0
    for name in statement.modifiers:
        is_hint = name in _HINTS or name.startswith(("L1::", "L2::"))
        if name in _ORDERS:
            mode |= _ORDERS[name]
        elif not (is_hint or name in _SPACES or name in TYPE_SIZES or name in own_modifiers):
            raise Unsupported("")
    return mode


def _halves(slots: list[WordSlot]) -> list[WordSlot]:
    """The same registers, with each one of 128 bits as two."""
    parts = []
    for slot in slots:
        parts += (
            [WordSlot(slot.word, 64), WordSlot(slot.word + 2, 64)] if slot.bits == 128 else [slot]
        )
    return parts


def _in_words(slots: list[WordSlot], whole: WordSlot) -> list[tuple[WordSlot, list[WordSlot]]]:
    """Each word of a register, with the narrow parts that make it up."""
    count = 32 // slots[0].bits
    words = [WordSlot(word, min(whole.bits, 32)) for word in whole.words]
    return [(word, slots[at * count : (at + 1) * count]) for at, word in enumerate(words)]


def _move(statement: Statement, out: Emitter) -> None:
    [type_], (to, origin) = statement.modifiers, statement.operands
    if isinstance(to, OperandGroup):
        whole = out.source(origin, type_)
        parts = out.results(to, f"b{bits_of(type_) // len(to.items)}")
        if parts[0].bits >= 32:
            out.emit("machine.move", parts, _halves([whole]))
            return
        for word, narrow in _in_words(parts, whole):
            out.emit("machine.unpack", narrow, [word], parts[0].bits)
    elif isinstance(origin, OperandGroup):
        parts = out.sources(origin, f"b{bits_of(type_) // len(origin.items)}")
        whole = out.result(to, type_)
        if parts[0].bits >= 32:
            out.emit("machine.move", _halves([whole]), parts)
            return
        for word, narrow in _in_words(parts, whole):
            out.emit("machine.pack", [word], narrow, parts[0].bits)
    else:
        value = out.source(origin, type_)
        out.emit("machine.move", _halves([out.result(to, type_)]), _halves([value]))


def _access_mode(statement: Statement, slots: list[WordSlot]) -> int:
    size = sum(slot.bits for slot in slots) // 8
    if size not in (1, 2, 4, 8, 16, 32) or len(slots) > 8:
        raise Unsupported("")
    type_ = type_of(statement)
    return access_mode("b64" if type_ == "b128" else type_) | ordering_of(statement)


def _parameter_location(address: PtxOperand, out: Emitter) -> WordSlot | KernelParameter | None:
    """What holds a parameter that is not accessed as memory is."""
    if not isinstance(address, MemoryOperand) or address.base is None:
        return None
    binding = out.binding(address.base)
    if isinstance(binding, KernelParameter):
        return KernelParameter(binding.offset + address.offset)
    if isinstance(binding, WordSlot) and out.scope.is_in_parameter_space(address.base):
        if address.offset != 0:
            raise Unsupported("")
        return binding
    return None


def _load_parameter(results: list[WordSlot], offset: int, mode: int, out: Emitter) -> None:
    """Each warp loads the parameter once, for all blocks."""
    if not 0 <= offset <= out.parameter_bytes - sum(slot.bits for slot in results) // 8:
        raise Unsupported("it reads past the kernel's parameters")
    base = out.special(PARAMETERS_ADDRESS)
    for result in results:
        value = out.draft.new_slot(result.bits)
        load = DecodedStep("machine.load", [value], [base, ZERO], mode, offset, source=out.line)
        load.parameter = offset
        out.draft.prologue.append(load)
        out.emit("machine.move", [result], [value])
        offset += result.bits // 8


def _load(statement: Statement, out: Emitter) -> None:
    values, address, *_cache_policy = statement.operands
    type_ = type_of(statement)
    results = _halves(out.results(values, type_))
    mode = _access_mode(statement, results) | AccessMode.READS
    held = _parameter_location(address, out)
    if isinstance(held, KernelParameter):
        _load_parameter(results, held.offset, mode, out)
    elif isinstance(held, WordSlot):
        [result] = results
        if result.bits > held.bits:
            raise Unsupported("")
        if result.bits in (8, 16):
            out.emit("machine.extend", [result], [held], mode)
        else:
            out.emit("machine.move", [result], [WordSlot(held.word, result.bits)])
    else:
        may_poll = mode & AccessMode.VOLATILE and space_of(statement) in ("global", None)
        if may_poll or mode & AccessMode.ATOMIC:
            mode |= AccessMode.OBSERVES
        out.access("machine.load", results, out.location(address, space_of(statement)), [], mode)


def _store(statement: Statement, out: Emitter) -> None:
    address, values, *_cache_policy = statement.operands
    sources = _halves(out.sources(values, type_of(statement)))
    mode = _access_mode(statement, sources) | AccessMode.WRITES
    held = _parameter_location(address, out)
    if isinstance(held, WordSlot) and len(sources) == 1 and sources[0].bits <= held.bits:
        out.emit("machine.move", [WordSlot(held.word, sources[0].bits)], sources)
    elif held is None and space_of(statement) != "const":
        out.access("machine.store", [], out.location(address, space_of(statement)), sources, mode)
    else:
        raise Unsupported("")


def _convert_address(statement: Statement, out: Emitter) -> None:
    to, origin = statement.operands
    space, type_ = space_of(statement), type_of(statement)
    if space is None or (type_ != "u64" and "to" not in statement.modifiers):
        raise Unsupported("")
    if space in ("shared", "local") and type_ == "u64":
        high = ZERO if "to" in statement.modifiers else out.constant(WINDOW, "u32")
        out.emit("machine.move", [out.result(to, type_)], [out.source(origin, "u32"), high])
    else:
        out.emit("machine.move", [out.result(to, type_)], [out.source(origin, type_)])


def _test_space(statement: Statement, out: Emitter) -> None:
    to, address = statement.operands
    number = _SPACE_NUMBERS[space_of(statement) or ""]
    out.emit("machine.is_in_space", [out.result(to, "pred")], [out.source(address, "u64")], number)


def _start_copy(statement: Statement, out: Emitter) -> None:
    ordering_of(statement, "async")
    to, origin, size, *rest = statement.operands
    if not isinstance(size, IntegerLiteral) or size.value not in (4, 8, 16):
        raise Unsupported("")
    if "L2::cache_hint" in statement.modifiers:
        rest.pop()
    whole = source_size = out.constant(size.value, "u32")
    for operand in rest:
        if isinstance(operand, Symbol) and out.scope.body.registers.get(operand.name) == "pred":
            source_size = out.temporary("u32")
            out.emit("selp.u32", [source_size], [ZERO, whole, out.source(operand, "pred")])
        else:
            source_size = out.source(operand, "u32")
    source = out.location(origin, "global")
    sources = [source.base, ZERO, source_size, out.constant(source.offset, "s64"), whole]
    step = out.access("machine.start_copy", [], out.location(to, "shared"), sources, 0)
    step.addresses = (2,)


def _copy(statement: Statement, out: Emitter) -> None:
    match statement.modifiers, statement.operands:
        case ("async", "commit_group"), ():
            out.emit("machine.commit_group", [], [])
        case ("async", "wait_group"), (IntegerLiteral(spared),):
            out.emit("machine.wait_for_groups", [], [], immediate=spared)
        case ("async", "wait_all"), ():
            out.emit("machine.commit_group", [], [])
            out.emit("machine.wait_for_groups", [], [])
        case ("async", *_), _:
            _start_copy(statement, out)
        case _:
            raise Unsupported("")


def _ignore(statement: Statement, out: Emitter) -> None:
    """A hint, or a pause, changes no value."""


def _create_policy(statement: Statement, out: Emitter) -> None:
    policy = statement.operands[0]
    out.emit("machine.move", [out.result(policy, "b64")], [out.constant(0, "b64")])


DECODERS: Final[dict[str, Decoder]] = {
    "mov": _move,
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "cvta": _convert_address,
    "isspacep": _test_space,
    "cp": _copy,
    "createpolicy": _create_policy,
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "nanosleep", "pmevent"), _ignore),
}
