"""Checks that an access is aligned, and stays inside the tensors that the kernel was given."""

from dataclasses import dataclass

import numpy as np

from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.arrays import Shape
from kernelgauge.engines.core.footprint import Footprint, Runs, footprint
from kernelgauge.engines.core.memory import NOWHERE, Region
from kernelgauge.engines.core.numerics import UNSIGNED
from kernelgauge.engines.core.state import Batch, Instruction
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind


@dataclass(slots=True, eq=False)
class Access:
    """One execution of a load, store or atomic by a batch."""

    op: Instruction
    frame: Batch
    size: int  # bytes an element
    footprint: Footprint

    @property
    def verb(self) -> str:
        """What a message says that the access does. An engine's subclass is more precise."""
        return "accesses"

    def place(self, runs: Runs, run: int) -> int:
        return self.frame.ids[self.footprint.programs(runs)[run]]

    def fault(self, kind: Kind, runs: Runs, run: int, byte: int, why: str) -> KernelFault:
        region, verb = runs.region, self.verb
        machine, place = self.frame.machine, self.place(runs, run)
        if region.index == NOWHERE:
            what = f"{verb} address {byte % 2**64:#x}, which lies in no tensor"
            return machine.fault(kind, self.op, place, what)
        offset = region.element(byte)
        what = f"{verb} {region.name}[{offset}], {why}"
        return machine.fault(kind, self.op, place, what, region.name, offset)


def check_bounds(
    access: Access, address: Address, mask: np.ndarray | None, extent: Shape | None
) -> None:
    """Raise KernelFault if the access is out of bounds or misaligned.

    Its footprint was made of the other arguments. Afterwards it counts in whole elements.
    """
    size = access.size
    if address.unit != size:
        access.footprint.groups = [_aligned(access, runs) for runs in access.footprint.groups]
    faults: list[KernelFault] = []
    for runs in access.footprint.groups:
        region = runs.region
        if not (region.dense and region.low <= runs.low * size and runs.high * size <= region.high):
            faults += _check_each_element(access, runs)
    if faults:
        earliest = min(faults, key=lambda fault: (fault.program or ())[::-1])
        access.frame.machine.report(earliest)
        _mask_stray_lanes(access, address.expanded(), mask, extent)


def _mask_stray_lanes(
    access: Access, address: Address, mask: np.ndarray | None, extent: Shape | None
) -> None:
    """After a waived fault, mask off the lanes that leave their allocation."""
    memory, ratio = access.frame.machine.memory, access.size // address.unit
    counts = np.array([region.storage.buffer.nbytes // access.size for region in memory.regions])
    address = Address(address.origin, address.offset // ratio, access.size)
    inside = (address.offset >= 0) & (address.offset < counts[address.origin])
    access.footprint = footprint(memory, address, inside if mask is None else inside & mask, extent)


def _aligned(access: Access, runs: Runs) -> Runs:
    unit = access.footprint.unit
    starts, rest = np.divmod(runs.starts, access.size // unit)
    if rest.any():
        run, start = runs.first(rest[:, None] != 0)
        kind = Kind.OUT_OF_BOUNDS if runs.region.index == NOWHERE else Kind.MISALIGNED
        why = f"at an address that is not a multiple of {access.size} bytes"
        raise access.fault(kind, runs, run, start * unit, why)
    return Runs(runs.region, starts, runs.length, runs.rows)


def _check_each_element(access: Access, runs: Runs) -> list[KernelFault]:
    """Check bounds element by element. Any argument's view of the same storage is in bounds."""
    size, storage = access.size, runs.region.storage
    count, whole = storage.buffer.nbytes // size, (1 << 8 * size) - 1
    if runs.low >= 0 and runs.high <= count:
        stray = runs.gather(storage.allowed(), UNSIGNED[size]) != whole
    else:
        elements = runs.elements()
        stray = (elements < 0) | (elements >= count)
        stray[~stray] = (
            storage.allowed()[: count * size].view(UNSIGNED[size])[elements[~stray]] != whole
        )
    if not np.count_nonzero(stray):
        return []
    run, element = runs.first(stray)
    byte = element * size
    return [access.fault(Kind.OUT_OF_BOUNDS, runs, run, byte, describe_miss(runs.region, byte))]


def describe_miss(region: Region, byte: int) -> str:
    pointer = region.pointer
    layout = f"shape {pointer.shape}, strides {pointer.strides}"
    if 0 <= byte < region.storage.buffer.nbytes:
        layout += "; the argument is a view, and the rest of its storage is not part of it"
    if byte < region.low:
        return f"before its first element ({layout})"
    if byte + pointer.itemsize <= region.high and not region.dense:
        return f"in a gap between its elements ({layout})"
    return f"past its end ({layout})"
