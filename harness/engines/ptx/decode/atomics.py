"""Atomics, fences, and the mbarrier, which is an atomic counter in shared memory."""

from typing import Final

from kernelgauge.engines.ptx.decode.emitter import Decoder, Emitter, access_mode
from kernelgauge.engines.ptx.decode.steps import WordSlot
from kernelgauge.engines.ptx.decode.transfers import ordering_of, space_of, type_of
from kernelgauge.engines.ptx.records import OPERATION_SHIFT, AccessMode
from kernelgauge.engines.ptx.syntax import TYPE_SIZES, PtxOperand, Statement
from kernelgauge.model.errors import Unsupported

# `native/atomics.cpp` has the same orders.
UPDATES: Final = (
    *("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"),
    *("arrive", "arrive_drop"),
)
_FLOATS: Final = {"f32": 1, "f64": 2, "f16": 3, "f16x2": 3, "bf16": 4, "bf16x2": 4}
_UPDATING: Final = AccessMode.ATOMIC | AccessMode.READS | AccessMode.WRITES


def _update_mode(update: str, type_: str) -> int:
    operation = UPDATES.index(update) | _FLOATS.get(type_, 0) << 8
    return access_mode(type_) | _UPDATING | operation << OPERATION_SHIFT


def _atomic(statement: Statement, out: Emitter) -> None:
    type_, operands = type_of(statement), list(statement.operands)
    [update] = [name for name in statement.modifiers if name in UPDATES[: UPDATES.index("arrive")]]
    if TYPE_SIZES[type_] not in (2, 4, 8) or (type_ in _FLOATS and update not in UPDATES[:3]):
        raise Unsupported("")
    results = [out.result(operands.pop(0), type_)] if statement.opcode == "atom" else []
    location = out.location(operands[0], space_of(statement))
    values = [out.source(operands[1], type_)]
    if update == "cas":
        values.append(out.source(operands[2], type_))
    mode = _update_mode(update, type_) | ordering_of(statement, update)
    out.access("machine.atomic", results, location, values, mode)


def _fence(statement: Statement, out: Emitter) -> None:
    ordering_of(statement, "sc", "gl")
    if "acquire" not in statement.modifiers:
        mode = AccessMode.BLOCK_SCOPE if "cta" in statement.modifiers else 0
        out.emit("machine.fence", [], [], mode)


def _arrive(
    results: list[WordSlot],
    address: PtxOperand,
    count: WordSlot,
    mode: int,
    space: str | None,
    out: Emitter,
) -> None:
    location = out.location(address, space)
    out.access("machine.atomic", results, location, [count], mode | AccessMode.BLOCK_SCOPE)


def _test_phase(statement: Statement, out: Emitter) -> None:
    done, address, phase, *_time_limit = statement.operands
    state = out.temporary("b64")
    mode = access_mode("b64") | AccessMode.READS | AccessMode.ATOMIC | AccessMode.OBSERVES
    location = out.location(address, space_of(statement))
    out.access("machine.finish_copies_of_mbarrier", [], location, [], 0)
    out.access("machine.load", [state], location, [], mode)
    if "parity" in statement.modifiers:
        parity, bit = out.source(phase, "u32"), 0
    else:
        parity, bit = WordSlot(out.source(phase, "b64").word + 1, 32), 31
    sources = [WordSlot(state.word + 1, 32), parity]
    out.emit("machine.has_phase_ended", [out.result(done, "pred")], sources, bit)


def _mbarrier(statement: Statement, out: Emitter) -> None:
    action, space = statement.modifiers[0], space_of(statement)
    ordering_of(statement, action, "noComplete", "parity")
    if action == "init":
        address, count = statement.operands
        counts = [out.source(count, "u32"), out.source(count, "u32")]
        mode = access_mode("b32") | AccessMode.WRITES
        out.access("machine.store", [], out.location(address, space), counts, mode)
    elif action in ("arrive", "arrive_drop"):
        state, address, *given = statement.operands
        arrivals = out.temporary("u64")
        low = out.source(given[0], "u32") if given else out.constant(1, "u32")
        out.emit("machine.move", [arrivals], [low, out.constant(0, "u32")])
        mode = _update_mode(action, "b64")
        if "relaxed" not in statement.modifiers:
            mode |= AccessMode.RELEASES
        _arrive([out.result(state, "b64")], address, arrivals, mode, space, out)
    elif action in ("test_wait", "try_wait"):
        _test_phase(statement, out)
    elif action == "pending_count":
        count, state = statement.operands
        out.emit("machine.move", [out.result(count, "b32")], [out.source(state, "b32")])
    elif action != "inval":
        raise Unsupported("")


def arrive_after_copies(statement: Statement, out: Emitter) -> None:
    """`cp.async.mbarrier.arrive`. Unless it has `.noinc`, it adds an arrival and takes it off."""
    [address], space = statement.operands, space_of(statement)
    out.access("machine.hand_copies_to_mbarrier", [], out.location(address, space), [], 0)
    if "noinc" in statement.modifiers:
        _arrive([], address, out.constant(1, "u64"), _update_mode("arrive", "b64"), space, out)


DECODERS: Final[dict[str, Decoder]] = {
    "atom": _atomic,
    "red": _atomic,
    "membar": _fence,
    "fence": _fence,
    "mbarrier": _mbarrier,
}
