"""The guarantees that docs/kernels.md gives for every bundled op, and for all but AdamW."""

from typing import Final

ALWAYS: Final = ("deterministic", "any_device")
IN_A_MODEL: Final = (*ALWAYS, "cuda_graph", "repeated_backward", "double_backward")
