"""Plain PyTorch versions of the functions in `kernelgauge.kernels`, with the same arguments.

Each rounds to the input dtype only where its kernel may, since the allowance follows from that.
"""

from kernelgauge.reference._adamw import adamw
from kernelgauge.reference._attention import attention
from kernelgauge.reference._fp8_linear import fp8_linear, fp8_quantize
from kernelgauge.reference._linear import linear
from kernelgauge.reference._moe import moe
from kernelgauge.reference._norm import layer_norm, rms_norm
from kernelgauge.reference._paged_attention import paged_attention
from kernelgauge.reference._softmax import cross_entropy, softmax
from kernelgauge.reference._swiglu import swiglu
from kernelgauge.reference._transformer_layer import transformer_layer

__all__ = [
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
