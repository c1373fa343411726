"""Guard bands: spare memory on both sides of a tensor, for kernels that the emulator cannot see.

A stray write changes a band. A stray read finds a value there that spoils the result. The tensor's
own storage keeps its size, its offset and the alignment that torch's allocator gives.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

import torch

from kernelgauge.bridge.memory import mark_padded
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind, SourceLine

MADE: Final = "a tensor made by"  # this begins the name of a tensor that the wrapper allocated
_ALIGNMENT: Final = 512  # of CUDA's allocator, and a multiple of the CPU's
# A band holds a whole unmasked block beside a small tensor, and some rows beside a large one.
LEAST_BAND_BYTES: Final = 8 << 10
_MOST_BYTES: Final = 256 << 10
_MOST_HELD: Final = 64 << 20  # bytes of dead tensors to hold before checking and freeing them
_PATTERNS: Final = 31  # neighbours differ, so that a copy from one band to another shows
_WORDS: Final = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fill(Enum):
    NAN = auto()  # a signalling one, so that arithmetic in place changes its bits
    HIGH = auto()  # a maximum or a comparison ignores NaN
    LOW = auto()
    ZERO = auto()


# Float4 has two signs in a byte, and e8m0 has none. Float4 has both its extremes in place of NaN.
_BYTES: Final = {
    torch.float4_e2m1fn_x2: {
        Fill.NAN: (0x7F, 0xF7),
        Fill.HIGH: (0x77, 0x76, 0x67),
        Fill.LOW: (0xFF, 0xFE, 0xEF),
    },
    torch.float8_e8m0fnu: {Fill.NAN: (0xFF,), Fill.HIGH: (0xFE, 0xFD, 0xFC), Fill.LOW: (1, 2, 3)},
}


@functools.cache
def _pattern(dtype: torch.dtype, fill: Fill, variant: int) -> int:
    """The bits of one element, as a signed integer."""
    if fill is Fill.ZERO:
        return 0
    if not dtype.is_floating_point:  # small, so that an index spoils a value and not the process
        return {Fill.NAN: 65, Fill.HIGH: 97, Fill.LOW: -97}[fill] + variant
    if dtype in _BYTES:
        choices = _BYTES[dtype][fill]
        return int.from_bytes([choices[variant % len(choices)]], signed=True)
    if fill is Fill.NAN and dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        return -0x80  # AMD's fp8 types have one NaN, in the place of negative zero.
    bits = 8 * dtype.itemsize
    if bits == 8:
        size, sign = (0x7F, variant % 2) if fill is Fill.NAN else (0x7B - variant % 4, 0)
    else:
        infinity = int(torch.tensor(math.inf, dtype=dtype).view(_WORDS[dtype.itemsize]))
        size, sign = infinity + (1 + variant) * (1 if fill is Fill.NAN else -1), 0
    return size - ((sign or fill is Fill.LOW) << (bits - 1))


@dataclass(frozen=True)
class Banded:
    name: str
    source: SourceLine | None
    bands: torch.Tensor  # two rows of words: before the tensor, and after it
    pattern: int
    storage: weakref.ref[torch.UntypedStorage]

    def is_hit(self) -> bool:
        least, most = self.bands.aminmax()
        return not least.item() == most.item() == self.pattern

    def fault(self, name: str) -> KernelFault:
        before, after = (row.nonzero() for row in (self.bands != self.pattern).cpu())
        count = len(after) or len(before)
        if len(after):
            gap, side = int(after[0]), f"past the end of {name}"
        else:
            gap, side = self.bands.shape[1] - 1 - int(before[-1]), f"before the start of {name}"
        elements = "elements" if count > 1 else "element"
        message = f"the kernel wrote {count:,} {elements} {side}"
        if gap:
            message += f", after a gap of {gap:,}"
        subject = name.removeprefix("input ")
        return KernelFault(Kind.OUT_OF_BOUNDS, message, self.source, argument=subject)


class GuardBands:
    def __init__(self, device: torch.device, fill_of: Callable[[int], Fill]) -> None:
        """`fill_of` is given the number of each tensor, in the order in which they get bands."""
        self.device, self._fill_of = device, fill_of
        self.names: list[str] = []  # by that number
        self.left_one_out = False  # some tensor has no bands, as during a graph's capture
        self._banded: list[Banded] = []
        self._bytes = 0

    def copy(
        self, tensor: torch.Tensor, name: str, source: SourceLine | None = None
    ) -> torch.UntypedStorage | None:
        """A copy of all of the tensor's storage, between bands. None if it cannot have bands."""
        old = tensor.untyped_storage()
        size, dtype = old.nbytes(), tensor.dtype.to_real()
        if not size or size % dtype.itemsize or tensor.device.type != self.device.type:
            return None
        with torch._C._DisableTorchDispatch():
            if self._bytes > _MOST_HELD:
                self._release()
            width = min(LEAST_BAND_BYTES + size - size % _ALIGNMENT, _MOST_BYTES)
            band, inner = width // dtype.itemsize, size // dtype.itemsize
            whole = torch.empty(
                2 * band + inner, dtype=_WORDS[dtype.itemsize], device=tensor.device
            )
            number = len(self.names)
            pattern = _pattern(dtype, self._fill_of(number), number % _PATTERNS)
            bands = whole.as_strided((2, band), (band + inner, 1)).fill_(pattern)
            storage = whole.untyped_storage()[width : width + size].copy_(old)
        mark_padded(storage)
        self.names.append(name)
        self._banded.append(Banded(name, source, bands, pattern, weakref.ref(storage)))
        self._bytes += whole.nbytes
        return storage

    def _release(self) -> None:
        if self.device.type == "cuda":  # another stream may still use them
            torch.cuda.synchronize()
        self._banded = [
            banded for banded in self._banded if banded.storage() is not None or banded.is_hit()
        ]
        self._bytes = 0

    def fault(self, outputs: Mapping[torch.UntypedStorage, str]) -> KernelFault | None:
        """The first stray write. Call this when the device is idle. `outputs` have better names."""
        with torch._C._DisableTorchDispatch():
            if (hit := next(filter(Banded.is_hit, self._banded), None)) is None:
                return None
            storage = hit.storage() if hit.name.startswith(MADE) else None
            return hit.fault(hit.name if storage is None else outputs.get(storage, hit.name))
