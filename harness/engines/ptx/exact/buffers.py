"""The shadows of one tensor's storage, for the length of a launch."""

import numpy as np

from kernelgauge.engines.core.bit_casts import DTYPES
from kernelgauge.engines.core.memory import as_elements
from kernelgauge.engines.core.numerics import F64, bits, round_to
from kernelgauge.engines.core.records import Buffer
from kernelgauge.engines.ptx.exact.native_run import FORMATS, NativeExactRun
from kernelgauge.engines.ptx.library import native_machine

SHADOWED_DTYPES = {**DTYPES, "float64": F64}


class ShadowedBuffer:
    """The machine trusts a shadow only if the bits are a rounding of it.

    The judge may have moved shadows and left the bits, which can be the user's own. So these are
    made to agree for the launch, and `put_back` undoes that.
    """

    def __init__(self, buffer: Buffer, dtype: str) -> None:
        assert buffer.shadow is not None and buffer.data is not None
        self._dtype = dtype
        self._elements = as_elements(buffer.data, SHADOWED_DTYPES[dtype])
        self._shadows = buffer.shadow(self._elements.dtype)
        if len(self._shadows) != len(self._elements) or not self._shadows.flags.c_contiguous:
            raise ValueError("a tensor's shadows do not match its elements")
        self._moved = self._find_moved()
        self._old_elements, self._old_shadows = (
            self._elements[self._moved],
            self._shadows[self._moved],
        )
        with np.errstate(all="ignore"):
            self._elements[self._moved] = round_to(self._old_shadows, self._elements.dtype)

    @property
    def for_the_machine(self) -> tuple[np.ndarray, int] | None:
        """A float64 needs no shadow there."""
        return None if self._dtype == "float64" else (self._shadows, self._elements.itemsize)

    def _native_arguments(self) -> tuple[int, int, int, int]:
        addresses = self._elements.ctypes.data, self._shadows.ctypes.data
        return *addresses, len(self._elements), FORMATS.index(self._dtype)

    def _find_moved(self) -> np.ndarray:
        if self._dtype != "float64" and native_machine().ptx_mirrors(*self._native_arguments()):
            return np.empty(0, np.intp)
        with np.errstate(all="ignore"):
            mirrored = round_to(self._shadows, self._elements.dtype)
            are_nan = np.isnan(mirrored) & np.isnan(self._elements)
        return np.flatnonzero((bits(mirrored) != bits(self._elements)) & ~are_nan)

    def settle(self, run: NativeExactRun) -> None:
        """Give a shadow to each element that was stored without a true one."""
        if self._dtype == "float64":
            self._shadows[:] = self._elements
        else:
            native_machine().ptx_settle(run.address, *self._native_arguments())

    def put_back(self) -> None:
        is_unwritten = bits(self._shadows[self._moved]) == bits(self._old_shadows)
        self._elements[self._moved[is_unwritten]] = self._old_elements[is_unwritten]
