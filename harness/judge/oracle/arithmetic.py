"""Torch's operators, sorted by how they round. One that is not named here rounds once."""

import math
from collections.abc import Sequence
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.operators import flat
from kernelgauge.judge.oracle.shadows import has_shadow


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS: Final = _names("_to_copy copy")

LOSSLESS: Final = _names("""
    abs neg sign sgn signbit copysign floor ceil round trunc frac remainder fmod floor_divide
    relu threshold threshold_backward hardtanh hardtanh_backward clamp clamp_min clamp_max
    max min amax amin aminmax maximum minimum fmax fmin cummax cummin median nanmedian mode
    kthvalue sort topk argmax argmin _unique _unique2 unique_dim unique_consecutive histc
    searchsorted bucketize eq ne lt le gt ge equal allclose isin isnan isinf isposinf isneginf
    any all logical_and logical_or logical_not nonzero count_nonzero _local_scalar_dense
    where masked_fill masked_select masked_scatter nan_to_num tril triu fill zero
    clone cat stack repeat flip roll constant_pad_nd reflection_pad1d reflection_pad2d complex
    index _unsafe_index index_select gather take embedding scatter index_copy index_fill
    slice_backward select_backward diagonal_backward slice_scatter select_scatter diag_embed
    max_pool2d_with_indices max_pool3d_with_indices im2col pixel_shuffle _conj_physical
    lift_fresh_copy
""")

RELATIVE: Final = _names("mul div reciprocal sqrt rsqrt")
"""An error in the input comes out no larger, so disturbing the result is enough."""

PRODUCTS: Final = _names("""
    mm bmm addmm baddbmm addbmm mv addmv dot vdot _addmm_activation _grouped_mm
    convolution convolution_backward
""")
ACCUMULATING: Final = _names("add sub addmm baddbmm addbmm addmv addr addcmul addcdiv")
"""In place, these carry a sum in memory."""

SUMS: Final = _names("sum nansum mean prod")
SCANS: Final = _names("cumsum cumprod logcumsumexp")
SCATTERS: Final = _names("""
    index_add index_reduce scatter_add scatter_reduce index_put _index_put_impl
    embedding_dense_backward
""")


def is_lossless(name: str, args: Sequence[Any]) -> bool:
    """Whether the operator only picks, moves or compares values. A cast is looked at apart."""
    if name in ("index_put", "_index_put_impl"):
        return not (len(args) > 3 and args[3])  # unless it accumulates
    return name in LOSSLESS or name in CASTS


def cast_source(name: str, args: Sequence[Any]) -> Any:
    """The argument that one of the `CASTS` reads."""
    return args[1] if name == "copy" else args[0]


def narrows(source: Any, dtype: torch.dtype) -> bool:
    """Whether a cast of `source` to `dtype` may round."""
    if not isinstance(source, torch.Tensor) or not has_shadow(source):
        return isinstance(source, torch.Tensor) and source.dtype.itemsize > 1
    return source.dtype.to_real() != dtype and source.dtype.to_real().itemsize >= dtype.itemsize


def operands(name: str, args: Sequence[Any]) -> list[torch.Tensor]:
    """The factors of a product, without its bias."""
    if name.startswith("convolution"):
        return flat(args[: 3 if name.endswith("backward") else 2])
    return flat(args[:2]) if name == "_grouped_mm" else flat(args)[-2:]


def terms(name: str, args: Sequence[Any]) -> int:
    """How many numbers go into one element of the result."""
    if name == "convolution":
        return math.prod(args[1].shape[1:])
    if name == "convolution_backward":
        return max(args[0].numel() // max(args[0].shape[1], 1), args[2].numel() // len(args[2]))
    if name in PRODUCTS:
        return int(operands(name, args)[0].shape[-1])
    if name in SUMS or name in SCANS:
        dims = args[1] if len(args) > 1 else None
        if dims is None or dims == [] or not args[0].dim():
            return int(args[0].numel())
        return math.prod(args[0].shape[dim] for dim in ([dims] if isinstance(dims, int) else dims))
    if name in SCATTERS:
        indices = [tensor for tensor in flat(args) if not tensor.is_floating_point()]
        if name.startswith("scatter") and indices[0].dim():
            return int(indices[0].shape[args[1]])
        return max((index.numel() for index in indices), default=1)
    return 1
