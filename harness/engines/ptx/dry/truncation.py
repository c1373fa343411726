"""Finds a size that the host cut to 32 bits, so that the kernel never sees it overflow."""

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from kernelgauge.engines.core.records import Argument, Pointer
from kernelgauge.engines.core.traffic import INT32_MAX
from kernelgauge.engines.ptx.decode.scope import parameter_offsets
from kernelgauge.engines.ptx.dry.plan import plan_of
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.tensors import bytes_of_argument
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind

_VECTOR_LENGTHS: Final = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class CutSize:
    """A parameter that has the low bits of some size of a tensor. That may be by chance."""

    position: int
    value: int
    size: int
    tensor: Pointer

    def fault(self, kernel: PtxKernel) -> KernelFault:
        message = (
            f"parameter {self.position + 1} of {kernel.name} has 32 bits and is given "
            f"{self.value:,}, which is what they keep of {self.size:,}, a size of "
            f"{self.tensor.name}. Use int64_t for it, on the host too"
        )
        return KernelFault(Kind.OVERFLOW, message, kernel.source, None, self.tensor.name, self.size)


def _large_sizes(tensor: Pointer) -> set[int]:
    shape = tensor.shape
    spans = [(first, stop) for stop in range(len(shape) + 1) for first in range(stop)]
    counts = {*tensor.strides, *(math.prod(shape[first:stop]) for first, stop in spans)}
    sizes = {count // length for count in counts for length in _VECTOR_LENGTHS}
    sizes |= {count * tensor.itemsize for count in counts}
    return {size for size in sizes if size > INT32_MAX}


def cut_sizes(kernel: PtxKernel, args: Sequence[Argument]) -> Iterator[CutSize]:
    """Only the parameters that an address or a branch depends on are looked at."""
    large = [(arg, _large_sizes(arg)) for arg in args if isinstance(arg, Pointer)]
    if not any(sizes for _, sizes in large):
        return
    *offsets, _ = parameter_offsets(kernel.function.parameters)
    for step in sorted(plan_of(kernel.program).needed, key=lambda step: step.index):
        if step.parameter is None or step.handler != "machine.load" or step.results[0].bits != 32:
            continue
        position = max(at for at, offset in enumerate(offsets) if offset <= step.parameter)
        data = bytes_of_argument(args[position], kernel.parameter_sizes[position])
        [value] = struct.unpack_from("<i", data, step.parameter - offsets[position])
        for tensor, sizes in large:
            for size in sorted(sizes, key=lambda size: abs(size - math.prod(tensor.shape))):
                if (size - value) % 2**32 == 0:
                    yield CutSize(position, value, size, tensor)


@contextlib.contextmanager
def blaming_cut_sizes(kernel: PtxKernel, args: Sequence[Argument]) -> Iterator[None]:
    """A size that has turned negative explains an absurd grid, or an access out of bounds."""
    try:
        yield
    except KernelFault as fault:
        if fault.kind in (Kind.OUT_OF_BOUNDS, Kind.GRID_LIMIT):
            for cut in cut_sizes(kernel, args):
                if cut.value < 0:
                    raise cut.fault(kernel) from None
        raise
