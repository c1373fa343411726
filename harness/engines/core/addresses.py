"""The pointers of a batch of programs. The first axis of each array runs over the programs."""

from dataclasses import dataclass

import numpy as np

from kernelgauge.engines.core.arrays import along, ramp


@dataclass(slots=True, eq=False)
class Address:
    """Pointers. Along the `lane` axis they are consecutive, and only the first is held."""

    origin: int | np.ndarray  # the region that each came from, as an index into `Memory.regions`
    offset: np.ndarray  # int64, from the start of that region's storage
    unit: int  # bytes per step of `offset`: the pointee's size unless some pointer is misaligned
    lane: int = 0  # 0 if no axis is known to be consecutive
    width: int = 1  # the length of that axis

    def expanded(self, unit: int | None = None) -> "Address":
        """The same pointers with no lane axis, counted in a `unit` no larger than their own."""
        offset = self.offset
        if self.lane:
            offset = offset + along(ramp(self.width), self.lane, offset.ndim)
        if unit is not None and unit != self.unit:
            return Address(self.origin, offset * (self.unit // unit), unit)
        return Address(self.origin, offset, self.unit)


def retype(address: Address, size: int) -> Address:
    """The same pointers, to elements of `size` bytes."""
    if size == address.unit:
        return address
    address = address.expanded(min(size, address.unit))
    ratio = size // address.unit
    if ratio == 1 or (address.offset % ratio).any():
        return address
    return Address(address.origin, address.offset // ratio, size)
