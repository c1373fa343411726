"""Loads and stores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.footprint import Runs, piece_of
from kernelgauge.engines.core.memory import unwritten_pattern
from kernelgauge.engines.core.numerics import F32, F64, bits
from kernelgauge.engines.core.races import Use
from kernelgauge.engines.core.records import Touched
from kernelgauge.engines.ttir.accesses import TileAccess, locate, pointee_dtype, track
from kernelgauge.engines.ttir.flow import ATOMICS, mask_of
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Effect, Frame
from kernelgauge.engines.ttir.planner import EffectBuilder, Planner
from kernelgauge.engines.ttir.values import Marked, unmark, with_mark

_UNMARKED = np.zeros(1, np.int64)


class Site:
    """The facts about one load, store or atomic that are the same in every execution."""

    def __init__(self, op: Operation, planner: Planner) -> None:
        self.op = op
        self.pointee = pointee_dtype(op)
        self.size = self.pointee.itemsize
        self.shadowed = op.attributes.get("shadowed", False)  # floats, in an exact run
        self.dtype = F64 if self.shadowed else self.pointee
        self.zero = np.zeros(1, self.dtype)
        # Narrow integers and fp8 have no spare bit pattern with which to mark unwritten memory.
        spare = self.size > 2 or (self.size == 2 and self.dtype.kind != "i")
        self.sees_unwritten = spare and not self.shadowed
        self._address = planner.slot(op.operands[0])
        self._mask = planner.slot(mask) if (mask := mask_of(op)) else None

    def target(self, frame: Frame) -> tuple[Address, np.ndarray | None]:
        address = frame.slots[self._address]
        mask = None if self._mask is None else frame.slots[self._mask]
        if frame.machine.marking:
            mask = frame.machine.trusted(mask, frame, self.op, "a mask")
            address = frame.machine.trusted(address, frame, self.op, "an address", mask)
        return address, mask

    def memory(self, runs: Runs) -> np.ndarray:
        storage = runs.region.storage
        if self.op.attributes.get("refreshes_shadow"):
            storage.shadow(F32)  # so that it is fetched while it still mirrors the buffer
        return storage.shadow(self.pointee) if self.shadowed else storage.data

    def wrote(self, access: TileAccess, runs: Runs, values: np.ndarray | None = None) -> None:
        """Call this after writing to `memory`, to bring the buffer and its shadow in step."""
        storage = runs.region.storage
        if self.shadowed:
            values = runs.gather(self.memory(runs), F64) if values is None else values
            runs.scatter(storage.data, values.astype(self.pointee))
        elif self.op.attributes.get("refreshes_shadow"):
            runs.scatter(storage.shadow(F32), runs.gather(storage.data, F32).astype(F64))
        self._log(access, runs, access.frame.machine.options.writes)

    def _log(self, access: TileAccess, runs: Runs, log: list[Touched] | None) -> None:
        if log is not None:
            programs = access.frame.ids[access.footprint.programs(runs)]
            touched = Touched(
                source=self.op.source,
                address=runs.region.storage.buffer.address,
                starts=runs.starts,
                length=runs.length,
                programs=programs,
                itemsize=self.size,
                is_atomic=self.op.name in ATOMICS,
            )
            log.append(touched)

    def fetch(self, access: TileAccess, fill: np.ndarray) -> Any:
        """The tensor that the access reads, marked where nobody wrote it."""
        pieces, stale = [], False
        for runs in access.footprint.groups:
            pieces.append(runs.gather(self.memory(runs), self.dtype))
            self._log(access, runs, access.frame.machine.options.reads)
            stale = stale or (self.sees_unwritten and runs.region.may_be_unwritten(self.size))
        value = access.footprint.tensor(pieces, fill)
        return with_mark(value, self._marks(access, pieces)) if stale else value

    def _marks(self, access: TileAccess, pieces: Sequence[np.ndarray]) -> np.ndarray | None:
        found = [bits(piece) == unwritten_pattern(self.size) for piece in pieces]
        if not any(map(np.count_nonzero, found)):
            return None
        machine, marks = access.frame.machine, []
        for runs, stale in zip(access.footprint.groups, found, strict=True):
            code = machine.mark_code(self.op, runs.region.index)
            offsets = runs.elements() * self.size
            marks.append((code + offsets) * (stale & runs.region.storage.buffer.fresh))
        return access.footprint.tensor(marks, _UNMARKED)


def signal_addresses(access: TileAccess) -> list[int]:
    """The addresses of the access that programs may wait on."""
    return [
        runs.region.storage.buffer.address + (start + at) * access.size
        for runs in access.footprint.groups
        if runs.region.storage.signals
        for start in runs.starts.tolist()
        for at in range(runs.length)
    ]


def _fill_in(value: Any, mask: np.ndarray, other: Any) -> Any:
    (value, mark), (other, other_mark) = unmark(value), unmark(other)
    if other_mark is not None:
        mark = np.where(mask, 0 if mark is None else mark, other_mark)
    return with_mark(np.where(mask, value, other), mark)


def _load(op: Operation, planner: Planner) -> Effect:
    site, result = Site(op, planner), planner.slot(op.results[0])
    is_plain = op.name == "tt.load"
    other_slot = planner.slot(op.operands[2]) if is_plain and len(op.operands) > 2 else None
    # A volatile load asks for whatever is there now, so it is no race.
    is_signal = not is_plain or op in planner.flow.signals or op.attributes.get("isVolatile")
    acquires = is_signal and (is_plain or planner.flow.orders(op)[0])

    def load(frame: Frame) -> None:
        address, mask = site.target(frame)
        access = locate(op, frame, site.size, address, mask)
        if not is_signal:
            for runs in access.footprint.groups:
                track(Use.READ, access, runs)
        elif acquires and frame.machine.ordering is not None:
            frame.machine.ordering.acquire(signal_addresses(access))
        # The hardware leaves zeros in the lanes that are masked off.
        other = site.zero if other_slot is None else frame.slots[other_slot]
        if mask is not None and (type(other) is Marked or other.size > 1):
            frame.slots[result] = _fill_in(site.fetch(access, site.zero), mask, other)
        else:
            frame.slots[result] = site.fetch(access, other.reshape(1))

    return load


def _store(op: Operation, planner: Planner) -> Effect:
    site, source = Site(op, planner), planner.slot(op.operands[1])
    is_plain = op.name == "tt.store"
    releases = not op.operands[0].type.shape if is_plain else planner.flow.orders(op)[1]

    def store(frame: Frame) -> None:
        machine = frame.machine
        address, mask = site.target(frame)
        value = machine.trusted(frame.slots[source], frame, op, "a stored value", mask)
        access = locate(op, frame, site.size, address, mask, value.shape)
        if not access.footprint.groups:
            return
        # Real kernels drop a lock or raise a flag with a plain store of one scalar.
        signals = signal_addresses(access) if machine.ordering is not None and releases else []
        table = access.footprint.table(value)
        for runs in access.footprint.groups:
            piece = piece_of(table, runs)
            if not is_plain:
                track(Use.ATOMIC, access, runs)
            elif not signals:
                track(Use.WRITE, access, runs, piece)
            runs.scatter(site.memory(runs), piece)
            site.wrote(access, runs, piece)
        machine.version += 1
        if machine.ordering is not None and signals:
            machine.ordering.release(signals)

    return store


EFFECTS: dict[str, EffectBuilder] = {
    "tt.load": _load,
    "tt.atomic_load": _load,
    "tt.store": _store,
    "tt.atomic_store": _store,
}
