"""The NumPy type in which each element type of the IR is held."""

from typing import Final

import numpy as np

from kernelgauge.engines.core import numerics
from kernelgauge.engines.core.numerics import BOOL, SIGNED
from kernelgauge.model.errors import Unsupported

FLOATS: Final[dict[str, np.dtype]] = {
    "f8E4M3FN": numerics.E4M3,
    "f8E5M2": numerics.E5M2,
    "f8E4M3FNUZ": numerics.E4M3_FNUZ,
    "f8E5M2FNUZ": numerics.E5M2_FNUZ,
    "f16": numerics.F16,
    "bf16": numerics.BF16,
    "f32": numerics.F32,
    "f64": numerics.F64,
}
# The IR's integers have no sign: each operation says how it reads them. They are held as signed.
_DTYPES: Final = FLOATS | {f"i{8 * size}": dtype for size, dtype in SIGNED.items()} | {"i1": BOOL}


def dtype_of(element: str) -> np.dtype:
    if element not in _DTYPES:
        raise Unsupported(f"the type {element} is not modelled")
    return _DTYPES[element]
