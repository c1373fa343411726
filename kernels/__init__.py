"""Triton kernels for training, with the autograd, autocast and `torch.compile` support of torch's own."""

from kernelgauge.kernels._adamw import adamw
from kernelgauge.kernels._norm import layer_norm, rms_norm

__all__ = ["adamw", "layer_norm", "rms_norm"]
