"""Barriers, and the instructions that the lanes of a warp run together."""

from typing import Final

from kernelgauge.engines.ptx.decode.emitter import Decoder, Emitter, items_of
from kernelgauge.engines.ptx.decode.steps import ZERO, WordSlot
from kernelgauge.engines.ptx.syntax import PtxOperand, Statement
from kernelgauge.model.errors import Unsupported

# `native/collectives.cpp` and `native/barriers.cpp` have the same numbers.
_SHUFFLES: Final = ("up", "down", "bfly", "idx")
_VOTES: Final = ("all", "any", "uni", "ballot")
_REDUCTIONS: Final = {
    "add.u32": 0,
    "add.s32": 0,
    "min.u32": 1,
    "max.u32": 2,
    "min.s32": 3,
    "max.s32": 4,
    "and.b32": 5,
    "or.b32": 6,
    "xor.b32": 7,
}
_MATCHES_ALL, _MATCHES_WIDE = 1, 2
_BARRIER_ACTIONS: Final = {"sync": 0, "popc": 1, "and": 2, "or": 3, "arrive": 4}
_ALIGNED, _WHOLE_BLOCK = 8, 16


def _synchronising(statement: Statement) -> list[str]:
    """The modifiers other than `.sync`, without which only cards before Volta run it."""
    modifiers = list(statement.modifiers)
    modifiers.remove("sync")
    return modifiers


def _value_and_predicate(operand: PtxOperand, out: Emitter) -> list[WordSlot]:
    types = ("b32", "pred")[: len(items_of(operand))]
    return [out.result(item, type_) for item, type_ in zip(items_of(operand), types, strict=True)]


def _shuffle(statement: Statement, out: Emitter) -> None:
    [mode] = [_SHUFFLES.index(name) for name in _synchronising(statement) if name != "b32"]
    results, value, lane, control, members = statement.operands
    sources = [out.source(operand, "b32") for operand in (value, lane, control, members)]
    out.emit("machine.shuffle", _value_and_predicate(results, out), sources, mode)


def _vote(statement: Statement, out: Emitter) -> None:
    (mode, type_), (result, vote, members) = _synchronising(statement), statement.operands
    sources = [out.source(vote, "pred"), out.source(members, "b32")]
    out.emit("machine.vote", [out.result(result, type_)], sources, _VOTES.index(mode))


def _match(statement: Statement, out: Emitter) -> None:
    (kind, type_), (results, value, members) = _synchronising(statement), statement.operands
    mode = {"any": 0, "all": _MATCHES_ALL}[kind] | {"b32": 0, "b64": _MATCHES_WIDE}[type_]
    sources = [out.source(value, type_), out.source(members, "b32")]
    out.emit("machine.match", _value_and_predicate(results, out), sources, mode)


def _reduce(statement: Statement, out: Emitter) -> None:
    result, value, members = statement.operands
    mode = _REDUCTIONS[".".join(_synchronising(statement))]
    sources = [out.source(value, "b32"), out.source(members, "b32")]
    out.emit("machine.reduce", [out.result(result, "b32")], sources, mode)


def _active_mask(statement: Statement, out: Emitter) -> None:
    [result] = statement.operands
    out.emit("machine.active_mask", [out.result(result, "b32")], [])


def _barrier(statement: Statement, out: Emitter) -> None:
    modifiers, operands = statement.modifiers, list(statement.operands)
    if modifiers == ("warp", "sync"):
        out.emit("machine.synchronise_warp", [], [out.source(operands[0], "b32")])
        return
    if not set(modifiers) <= {*_BARRIER_ACTIONS, "cta", "aligned", "red", "u32", "pred"}:
        raise Unsupported("")
    [mode] = [_BARRIER_ACTIONS[name] for name in modifiers if name in _BARRIER_ACTIONS]
    if statement.opcode == "bar" or "aligned" in modifiers:
        mode |= _ALIGNED
    results, vote = [], ZERO
    if "red" in modifiers:
        results = [out.result(operands.pop(0), "u32" if "popc" in modifiers else "pred")]
        vote = out.source(operands.pop(), "pred")
    number, *count = (out.source(operand, "u32") for operand in operands)
    if not count and "arrive" in modifiers:
        raise Unsupported("")
    if not count:
        mode |= _WHOLE_BLOCK
    sources = [number, count[0] if count else ZERO, vote, out.constant(-1, "b32")]
    out.emit("machine.barrier", results, sources, mode)


DECODERS: Final[dict[str, Decoder]] = {
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "activemask": _active_mask,
    "bar": _barrier,
    "barrier": _barrier,
}
