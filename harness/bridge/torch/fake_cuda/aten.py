"""CPU kernels for the ops, used beside Triton kernels, that torch implements only for CUDA."""

from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.patching import Patches

# Each has overloads that take an `out_dtype`, as the last positional argument.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")

_real_allow_math_attention = torch._C._set_sdp_use_math


def _product(name: str) -> Callable[..., torch.Tensor]:
    @untraced
    def kernel(*args: Any, out: torch.Tensor | None = None, **scales: Any) -> torch.Tensor:
        *operands, out_dtype = args
        wide = torch.promote_types(out_dtype, torch.float32)
        with torch._C._DisableAutocast():
            result = getattr(torch, name)(*(operand.to(wide) for operand in operands), **scales)
        if out is None:
            return result.to(out_dtype)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return kernel


class CudaOnlyOps:
    def __init__(self) -> None:
        self._library: Any = None
        self._kernels = {
            op: _product(name)
            for name in _PRODUCTS
            for op in (f"aten::{name}.dtype", f"aten::{name}.dtype_out")
            if torch._C._dispatch_has_kernel(op)
            and not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op, "CPU")
        }
        # `sdpa_kernel` may enable only backends that a CPU lacks, so the math backend is kept on.
        self._attention = Patches(
            [(torch._C, "_set_sdp_use_math", lambda allowed: _real_allow_math_attention(True))]
        )

    def switch(self, on: bool) -> None:
        self._attention.switch(on)
        if on and self._library is None:
            self._library = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
            for op, kernel in self._kernels.items():
                self._library.impl(op, "CPU", kernel)
        elif not on and self._library is not None:
            self._library.reset()
            self._library = None
