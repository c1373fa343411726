"""The decoders of the instructions that compute. Their handlers are in `native/compute/`."""

from kernelgauge.engines.ptx.decode.compute import (  # noqa: F401 (they fill the table)
    bit_fields,
    comparisons,
    conversions,
    floats,
    integers,
    matrices,
    packed_integers,
    wmma,
)
from kernelgauge.engines.ptx.decode.compute.forms import DECODERS
from kernelgauge.engines.ptx.decode.compute.libdevice import decode_library_call

__all__ = ["DECODERS", "decode_library_call"]
