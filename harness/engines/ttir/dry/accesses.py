"""Loads, stores and atomics as a survey runs them: counted, and not carried out."""

from typing import Any

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.bounds import describe_miss
from kernelgauge.engines.core.footprint import Runs, footprint
from kernelgauge.engines.core.memory import NOWHERE
from kernelgauge.engines.core.traffic import is_huge
from kernelgauge.engines.ttir.accesses import TileAccess, pointee_dtype
from kernelgauge.engines.ttir.dry.machine import (
    UNKNOWN,
    UNKNOWN_PRODUCT,
    machine_of,
)
from kernelgauge.engines.ttir.flow import ACCESSES, WRITES, Flow, mask_of, steering
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Frame, first_marked
from kernelgauge.engines.ttir.planner import Planner
from kernelgauge.engines.ttir.values import unmark, with_mark
from kernelgauge.model.findings import Kind


def _narrow_product(flow: Flow, access: Operation) -> Operation | None:
    """The int32 product of loaded data in an address, if no other term could reach far.

    With such a term, the product may well be a small offset inside a row.
    """
    terms = flow.upstream(
        [access.operands[0]], lambda value: not (value.op and value.op.name in ACCESSES)
    )
    ops = [value.op for value in terms if value.op]
    products = [op for op in ops if op.name in ("arith.muli", "arith.shli")]
    loads = [op for op in ops if op.name in ACCESSES]
    is_advanced = any(value.type.pointee and not value.op for value in terms - set(flow.parameters))
    of_data = [
        op for op in products if any(value.op in loads for value in flow.upstream(op.operands))
    ]
    if is_advanced or any(op.results[0].type.element == "i64" for op in (*products, *loads)):
        return None
    return min(of_data, key=flow.operations.index, default=None)


class CountedAccess:
    def __init__(self, op: Operation, planner: Planner) -> None:
        self.op, self.dtype = op, pointee_dtype(op)
        self.address = planner.slot(op.operands[0])
        self.mask = planner.slot(mask) if (mask := mask_of(op)) else None
        wanted = [value for value in op.results if value in (planner.wanted or ())]
        self.result = planner.slot(wanted[0]) if wanted else None
        has_other = wanted and op.name == "tt.load" and len(op.operands) > 2
        self.other = planner.slot(op.operands[2]) if has_other else None
        # Bounds are checked only if no address, mask or branch depends on a load. Loaded indices
        # may be out of date, because the earlier launches that would have written them did not run.
        inputs = planner.flow.upstream([op.operands[0], *steering(planner.flow.operations)])
        self.is_certain = not any(value.op and value.op.name in ACCESSES for value in inputs)
        self.narrow_product = _narrow_product(planner.flow, op)

    def __call__(self, frame: Frame) -> None:
        machine, size = machine_of(frame), self.dtype.itemsize
        address, doubt = unmark(frame.slots[self.address])
        mask, unsure = (None, None) if self.mask is None else unmark(frame.slots[self.mask])
        if unsure is not None:
            machine.distrust(unsure, frame, self.op, "a mask")
            mask = mask | (unsure != 0)
        if doubt is not None:
            doubt = self._weigh(doubt if mask is None else doubt * mask, address, frame)
        extent = None if doubt is None else doubt.shape
        access = TileAccess(self.op, frame, size, footprint(machine.memory, address, mask, extent))
        if address.unit != size:
            ratio = size // address.unit
            groups = access.footprint.groups
            groups[:] = [
                Runs(runs.region, runs.starts // ratio, runs.length, runs.rows) for runs in groups
            ]
        weights = machine.weights_of(frame)
        for runs in access.footprint.groups:
            if self.is_certain and doubt is None and not machine.guessed:
                self._require_inside(access, runs)
            if machine.ends_only:
                continue
            if self.op.name not in ("tt.store", "tt.atomic_store"):
                machine.loads.add(access, runs, weights, doubt is None)
            if self.op.name in WRITES:
                machine.stores.add(access, runs, weights, doubt is None)
        if self.result is not None:
            frame.slots[self.result] = self._value(access, mask, doubt is None and unsure is None)

    def _weigh(self, doubt: np.ndarray, address: Address, frame: Frame) -> np.ndarray | None:
        if not doubt.any():
            return None
        machine = machine_of(frame)
        region = machine.memory.regions[int(np.max(address.origin))]
        machine.require_no_wrap(doubt, frame, self.op, f"an address in {region.name}", region.name)
        if doubt.max() == UNKNOWN_PRODUCT and is_huge(region, self.dtype.itemsize):
            if self.narrow_product is not None:
                what = (
                    f"multiplies loaded data in int32 for an offset into {region.name}, whose far "
                    "end no int32 reaches. Convert to tl.int64 before this arithmetic"
                )
                place, _ = first_marked(doubt, frame)
                raise machine.fault(Kind.OVERFLOW, self.narrow_product, place, what, region.name)
            machine.give_up_on(self.op, f"an offset into {region.name} is an int32 product of data")
        return doubt

    def _require_inside(self, access: TileAccess, runs: Runs) -> None:
        regions, size = runs.region.storage.regions, access.size
        low, high = min(region.low for region in regions), max(region.high for region in regions)
        if runs.low * size < low:
            run, byte = int(runs.starts.argmin()), runs.low * size
        elif runs.high * size > high:
            run, byte = int(runs.starts.argmax()), (runs.high - 1) * size
        else:
            return
        raise access.fault(Kind.OUT_OF_BOUNDS, runs, run, byte, describe_miss(runs.region, byte))

    def _value(self, access: TileAccess, mask: np.ndarray | None, is_known: bool) -> Any:
        groups, result = access.footprint.groups, self.op.results[0].type
        zero = np.zeros(
            (1,) * (len(result.shape) + 1), "?" if result.element == "i1" else self.dtype
        )
        value, mark = zero, np.full((1, *result.shape), UNKNOWN)
        if (
            is_known
            and self.op.name == "tt.load"
            and all(self._is_readable(runs) for runs in groups)
        ):
            pieces = [runs.gather(runs.region.storage.data, self.dtype) for runs in groups]
            value, mark = access.footprint.tensor(pieces, zero.reshape(1)), 0 * zero.astype(int)
        if mask is None or not is_known:
            return with_mark(value, mark)
        other, other_mark = unmark(zero if self.other is None else access.frame.slots[self.other])
        mark = np.where(mask, mark, 0 if other_mark is None else other_mark)
        return with_mark(np.where(mask, value, other), mark)

    def _is_readable(self, runs: Runs) -> bool:
        storage, size = runs.region.storage, self.dtype.itemsize
        return (
            runs.region.index != NOWHERE
            and storage.buffer.data is not None
            and not storage.written
            and runs.low >= 0
            and runs.high * size <= storage.buffer.nbytes
            and not (size > 2 and runs.region.may_be_unwritten(size))
        )
