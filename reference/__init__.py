"""Plain PyTorch versions of the functions in `kernelgauge.kernels`, with the same arguments."""

from kernelgauge.reference._adamw import adamw
from kernelgauge.reference._norm import layer_norm, rms_norm

__all__ = ["adamw", "layer_norm", "rms_norm"]
