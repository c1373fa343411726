"""Hand a load, store or atomic of the IR to the checks of bounds and races."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from kernelgauge.engines.core import bounds, races
from kernelgauge.engines.core.addresses import Address
from kernelgauge.engines.core.arrays import Shape
from kernelgauge.engines.core.footprint import Runs, footprint
from kernelgauge.engines.ttir.dtypes import dtype_of
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.machine import Frame

_VERBS: Final = {"tt.load": "reads", "tt.store": "writes"}


@dataclass(slots=True, eq=False)
class TileAccess(bounds.Access):
    op: Operation
    frame: Frame

    @property
    def verb(self) -> str:
        return _VERBS.get(self.op.name, "atomically accesses")


def pointee_dtype(op: Operation) -> np.dtype:
    return dtype_of(op.operands[0].type.pointee)


def locate(
    op: Operation,
    frame: Frame,
    size: int,
    address: Address,
    mask: np.ndarray | None,
    extent: Shape | None = None,
) -> TileAccess:
    """Resolve an access to runs of elements. Raises KernelFault if out of bounds or misaligned."""
    access = TileAccess(op, frame, size, footprint(frame.machine.memory, address, mask, extent))
    bounds.check_bounds(access, address, mask, extent)
    return access


def track(use: races.Use, access: TileAccess, runs: Runs, values: np.ndarray | None = None) -> None:
    """Look for races within each program and between programs. `values` is given for a store."""
    if access.frame.threads is not None:
        access.frame.threads.note(use, access, runs, values)
    races.track(use, access, runs, values)
