"""The `kg.tol` that applies to an output."""

from kernelgauge.model.op import Op
from kernelgauge.model.options import Tolerance
from kernelgauge.model.tree import names_output


def tolerance_of(op: Op, name: str) -> Tolerance:
    """Of the keys that name the output, the longest one wins."""
    keys = [key for key in op.tolerance if key and names_output(key, name)]
    return op.tolerance.get(max(keys, key=len, default=""), Tolerance())
