"""Atomic updates. Those on one address take effect one after another, in the programs' order."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from kernelgauge.engines.core.footprint import Runs, piece_of
from kernelgauge.engines.core.memory import as_elements, unwritten_pattern
from kernelgauge.engines.core.numerics import UNSIGNED, bits
from kernelgauge.engines.core.races import Use
from kernelgauge.engines.ttir.accesses import TileAccess, locate, track
from kernelgauge.engines.ttir.ir import Operation, markers
from kernelgauge.engines.ttir.machine import Effect, Frame, Machine, Waiting
from kernelgauge.engines.ttir.planner import EffectBuilder, Planner
from kernelgauge.engines.ttir.transfers import Site, signal_addresses
from kernelgauge.model.findings import Kind

Update = Callable[..., np.ndarray]


def _exchange(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return new


def _compare_and_swap(old: np.ndarray, expected: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.where(bits(old) == bits(expected), new, old)


def _rounded_sum(rounds: Update) -> Update:
    return lambda old, new: rounds(old + new)


# By Triton's RMWOp. The flag says that the operands are read as unsigned.
_UPDATES: Final[dict[int, tuple[Update, bool]]] = {
    1: (np.bitwise_and, False),
    2: (np.bitwise_or, False),
    3: (np.bitwise_xor, False),
    4: (np.add, False),
    5: (np.add, False),
    6: (np.maximum, False),
    7: (np.minimum, False),
    8: (np.maximum, True),
    9: (np.minimum, True),
    10: (_exchange, False),
}

# Triton has no such atomics through pointers, so the front end writes a marked sum for them.
_MARKED_UPDATES: Final[dict[str, Update]] = {
    markers.FLOAT_MAXIMUM: np.fmax,
    markers.FLOAT_MINIMUM: np.fmin,
}


def _in_turn(
    cells: np.ndarray, where: np.ndarray, update: Update, operands: Sequence[np.ndarray]
) -> np.ndarray:
    """Apply updates whose addresses repeat, and return the value that each one found."""
    order = where.argsort(kind="stable")
    where, operands = where[order], [x[order] for x in operands]
    edges = np.flatnonzero(np.r_[True, where[1:] != where[:-1], True])
    turn, ends, found = edges[:-1], edges[1:], np.empty(len(where), cells.dtype)
    if isinstance(update, np.ufunc) and len(turn) < (ends - turn).max():
        for first, end in zip(turn, ends, strict=True):
            queue = np.concatenate([cells[where[first], None], operands[0][first:end]])
            history = update.accumulate(queue, dtype=cells.dtype)
            found[order[first:end]], cells[where[first]] = history[:-1], history[-1]
        return found
    while len(turn):
        found[order[turn]] = old = cells[where[turn]]
        cells[where[turn]] = update(old, *(x[turn] for x in operands))
        waiting = turn + 1 < ends
        turn, ends = turn[waiting] + 1, ends[waiting]
    return found


def _apply(
    data: np.ndarray,
    runs: Runs,
    update: Update,
    operands: Sequence[np.ndarray],
    returns: bool,
    order: np.ndarray | slice,
) -> np.ndarray:
    """`order` is that in which the elements of `runs` take their turns."""
    dtype = operands[0].dtype
    if len(runs.starts) * runs.length == 1 or runs.are_disjoint():
        old = runs.gather(data, dtype)
        runs.scatter(data, update(old, *operands))
        return old
    where, flat = runs.elements().ravel()[order], [x.ravel()[order] for x in operands]
    if not returns and isinstance(update, np.ufunc):
        update.at(as_elements(data, dtype), where, flat[0])
        return operands[0]
    found = np.empty(len(where), dtype)
    found[order] = _in_turn(as_elements(data, dtype), where, update, flat)
    return found.reshape(-1, runs.length)


def _order(machine: Machine, runs: Runs) -> np.ndarray | slice:
    if (seed := machine.options.shuffle) is None:
        return slice(None)
    return np.random.default_rng(seed).permutation(len(runs.starts) * runs.length)


def _require_written(site: Site, access: TileAccess, runs: Runs) -> None:
    if site.sees_unwritten and runs.region.may_be_unwritten(site.size):
        words = runs.gather(runs.region.storage.data, UNSIGNED[site.size])
        if np.count_nonzero(stale := words == unwritten_pattern(site.size)):
            run, element = runs.first(stale)
            why = "which nobody wrote"
            fault = access.fault(Kind.UNINITIALIZED, runs, run, element * site.size, why)
            access.frame.machine.report(fault)


def _atomic(op: Operation, planner: Planner) -> Effect:
    site, result = Site(op, planner), planner.slot(op.results[0])
    is_swap = op.name == "tt.atomic_cas"
    update, unsigned = (
        (_compare_and_swap, False) if is_swap else _UPDATES[op.attributes["atomic_rmw_op"]]
    )
    if (marker := op.operands[1].op) is not None:
        update = _MARKED_UPDATES.get(marker.attributes.get("symbol", ""), update)
    if update is np.add and (rounds_sum := op.attributes.get("rounds_sum")):  # in an exact run
        update = _rounded_sum(rounds_sum)
    sources = planner.slots_of(op.operands[1 : 3 if is_swap else 2])
    acquires, releases = planner.flow.orders(op)
    returns = planner.is_used(op.results[0])

    def atomic(frame: Frame) -> None:
        machine, ordering = frame.machine, frame.machine.ordering
        address, mask = site.target(frame)
        values = [machine.trusted(frame.slots[at], frame, op, "an atomic", mask) for at in sources]
        extent = (len(frame.ids), *op.operands[0].type.shape)
        access = locate(op, frame, site.size, address, mask, extent)
        signals = signal_addresses(access) if ordering is not None else []
        if ordering is not None and acquires:
            ordering.acquire(signals)
        tables = [access.footprint.table(bits(x) if unsigned else x) for x in values]
        pieces, changed = [], False
        for runs in access.footprint.groups:
            if returns or update is not _exchange:
                _require_written(site, access, runs)
            track(Use.ATOMIC, access, runs)
            operands, order = [piece_of(table, runs) for table in tables], _order(machine, runs)
            old = _apply(site.memory(runs), runs, update, operands, returns, order)
            site.wrote(access, runs)
            pieces.append(old.view(site.dtype))
            changed = (
                changed
                or not returns
                or old.tobytes() != runs.gather(site.memory(runs), old.dtype).tobytes()
            )
        machine.version += changed
        # An atomic that changed nothing, such as a poll, is no release, because no other program
        # can observe it.
        if ordering is not None and releases and signals and changed:
            ordering.release(signals)
        if returns:
            frame.slots[result] = access.footprint.tensor(pieces, site.zero)

    return atomic


def _poll(op: Operation, planner: Planner) -> Effect:
    site, (source, result) = Site(op, planner), planner.slots_of([op.operands[1], op.results[0]])
    times_out, (acquires, _) = len(op.operands) > 2, planner.flow.orders(op)

    def poll(frame: Frame) -> Waiting:
        machine = frame.machine
        access = locate(op, frame, site.size, *site.target(frame))
        expected = machine.trusted(frame.slots[source], frame, op, "an atomic")
        seen, version, idle = np.zeros(1, bool), -1, 0
        while True:
            seen = seen | (
                machine.trusted(site.fetch(access, site.zero), frame, op, "a wait") == expected
            )
            idle, version = idle + 1 if version == machine.version else 0, machine.version
            # Time is up once the other programs have had a few turns and changed nothing.
            if seen.all() or (times_out and idle > 2):
                break
            machine.waiting_at = op
            yield idle > 0 and not times_out
        if acquires and machine.ordering is not None and seen.any():
            machine.ordering.acquire(signal_addresses(access))
        frame.slots[result] = seen

    return poll


EFFECTS: dict[str, EffectBuilder] = {
    "tt.atomic_rmw": _atomic,
    "tt.atomic_cas": _atomic,
    "tt.atomic_poll": _poll,
}
