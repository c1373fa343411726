"""Triton kernels for training and serving, under autograd, autocast and `torch.compile`."""

from kernelgauge.kernels._adamw import adamw
from kernelgauge.kernels._attention import attention
from kernelgauge.kernels._cross_entropy import cross_entropy
from kernelgauge.kernels._fp8_linear import fp8_linear
from kernelgauge.kernels._fp8_quantize import fp8_quantize
from kernelgauge.kernels._linear import linear
from kernelgauge.kernels._moe import moe
from kernelgauge.kernels._norm import layer_norm, rms_norm
from kernelgauge.kernels._optimizer import AdamW
from kernelgauge.kernels._paged_attention import paged_attention
from kernelgauge.kernels._softmax import softmax
from kernelgauge.kernels._swiglu import swiglu
from kernelgauge.kernels._transformer_layer import TransformerLayer, transformer_layer

__all__ = [
    "AdamW",
    "TransformerLayer",
    "adamw",
    "attention",
    "cross_entropy",
    "fp8_linear",
    "fp8_quantize",
    "layer_norm",
    "linear",
    "moe",
    "paged_attention",
    "rms_norm",
    "softmax",
    "swiglu",
    "transformer_layer",
]
