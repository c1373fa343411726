"""Runs one launch on shadows."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final
from weakref import WeakKeyDictionary

import numpy as np

from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.constants import as_written, is_short
from kernelgauge.engines.core.records import Argument, LaunchOptions, Pointer, Resolver
from kernelgauge.engines.core.sites import Rounded, RoundingSite
from kernelgauge.engines.ptx import launcher
from kernelgauge.engines.ptx.decode.scope import parameter_offsets
from kernelgauge.engines.ptx.exact.buffers import SHADOWED_DTYPES, ShadowedBuffer
from kernelgauge.engines.ptx.exact.native_run import NativeExactRun
from kernelgauge.engines.ptx.exact.sums import roles_of
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.records import NO_SHADOW
from kernelgauge.engines.ptx.shapes import LaunchShape
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SourceLine

_PARTS: Final = {"complex64": "float32", "complex128": "float64"}
# The compiler or the host code has rounded such a number, perhaps more than once.
_GIVEN: Final = RoundingSite(None, "float32", Rounded.KEPT)
_LARGEST_FLOAT32: Final = float(np.finfo(np.float32).max)


@functools.lru_cache(maxsize=4096)
def _meant_by(bits: int) -> tuple[float, bool]:
    """The number that a float32 stands for, and whether that is only a guess."""
    value = np.array([bits], np.uint32).view(np.float32)
    if is_short(value) or abs(value.item()) == _LARGEST_FLOAT32:
        return value.item(), False
    meant = as_written(value).item()
    return meant, not meant.is_integer()


@dataclass(frozen=True)
class _KernelFacts:
    lines: Sequence[SourceLine | None]  # None is the first
    line_numbers: np.ndarray  # These two are by instruction.
    roles: np.ndarray


_facts_by_kernel: Final[WeakKeyDictionary[PtxKernel, _KernelFacts]] = WeakKeyDictionary()


def _facts_of(kernel: PtxKernel) -> _KernelFacts:
    if kernel not in _facts_by_kernel:
        lines, numbers = kernel.line_numbers
        shifted = (numbers + 1).astype(np.uint32)
        _facts_by_kernel[kernel] = _KernelFacts([None, *lines], shifted, roles_of(kernel.program))
    return _facts_by_kernel[kernel]


def _float_types(args: Sequence[Argument]) -> dict[int, str]:
    """The dtype of each buffer that an argument views as floats, by its address."""
    found: dict[int, str] = {}
    for pointer in args:
        if isinstance(pointer, Pointer) and pointer.buffer.nbytes:
            dtype = _PARTS.get(pointer.dtype, pointer.dtype)
            if (
                dtype in SHADOWED_DTYPES
                and found.setdefault(pointer.buffer.address, dtype) != dtype
            ):
                raise Unsupported("it keeps floats of several types in one buffer")
    return found


class _ExactLaunch:
    """It fits `ExactHooks`."""

    def __init__(self, kernel: PtxKernel, args: Sequence[Argument], casts: BitCasts) -> None:
        facts = _facts_of(kernel)
        self.run = NativeExactRun(casts, facts.lines, facts.line_numbers, facts.roles)
        self.state = self.run.address
        self.buffers: dict[int, ShadowedBuffer] = {}
        self._float_types = _float_types(args)
        literals = {
            row: _meant_by(bits) for row, bits, size in kernel.program.float_constants if size == 4
        }
        parameters, size = _float_parameters(kernel, args)
        given = [*literals.values(), *parameters.values()]
        values = np.array([value for value, _ in given], np.float64)
        # One call gives equal numbers equal errors.
        if guesses := [at for at, (_, is_guess) in enumerate(given) if is_guess]:
            with np.errstate(all="ignore"):
                values[guesses] = casts.at_site(_GIVEN, values[guesses])
        self.constants = kernel.program.constants.copy()
        self.constants["shadows"][list(literals), 1] = values[: len(literals)]
        self.parameter_shadows = np.full(size // 2 + 4, NO_SHADOW, np.uint64).view(np.float64)
        self.parameter_shadows[[offset // 2 + 1 for offset in parameters]] = values[len(literals) :]

    def shadows(self, pointer: Pointer) -> tuple[np.ndarray, int] | None:
        buffer = pointer.buffer
        dtype = _PARTS.get(pointer.dtype, pointer.dtype)
        if dtype not in SHADOWED_DTYPES:
            dtype = self._float_types.get(buffer.address, buffer.shadowed_as)
        if buffer.shadow is None or not buffer.nbytes or dtype not in SHADOWED_DTYPES:
            return None
        if buffer.address not in self.buffers:
            self.buffers[buffer.address] = ShadowedBuffer(buffer, dtype)
        return self.buffers[buffer.address].for_the_machine


def _float_parameters(
    kernel: PtxKernel, args: Sequence[Argument]
) -> tuple[dict[int, tuple[float, bool]], int]:
    """What each float32 parameter stands for, by its offset, and the size of all parameters.

    The floats in a struct have no type. The machine knows them when it finds them with no shadow.
    """
    declared = kernel.function.parameters
    *offsets, size = parameter_offsets(declared)
    found = {}
    for parameter, offset, argument in zip(declared, offsets, args, strict=False):
        if isinstance(argument, float) and parameter.size == 4:
            found[offset] = (
                argument,
                not is_short(np.array([argument])) and not argument.is_integer(),
            )
        elif isinstance(argument, bytes) and parameter.type == "f32" and len(argument) == 4:
            found[offset] = _meant_by(*struct.unpack("<I", argument))
    return found, size


def run_exactly(
    kernel: PtxKernel,
    shape: LaunchShape,
    args: Sequence[Argument],
    resolve: Resolver | None,
    options: LaunchOptions,
    casts: BitCasts,
) -> frozenset[RoundingSite]:
    """Returns the sites that the launch has passed."""
    exact = _ExactLaunch(kernel, args, casts)
    try:
        launcher.launch(kernel, shape, args, resolve, options, exact)
    finally:
        for buffer in exact.buffers.values():
            buffer.settle(exact.run)
            buffer.put_back()
    return exact.run.finish()
