"""Oracles that hand each value to a `Rounder`, as a widened Triton kernel does.

`KernelOracle` is the torch half of a kernel's exact run: its wrapper, or all of a plain torch one.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kernelgauge.dispatch.operators import (
    Operator,
    flat,
    has_python_body,
    is_custom,
    operator,
    run_body,
)
from kernelgauge.dispatch.tracing import is_under_compile
from kernelgauge.judge import arithmetic
from kernelgauge.judge.fused import in_parts
from kernelgauge.judge.oracle import Oracle, has_shadow
from kernelgauge.judge.rounders import Perturbation
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.op import dtype_name
from kernelgauge.model.places import is_users_file
from kernelgauge.model.rounding import SIGNIFICANT_BITS, Rounded, Rounder, RoundingSite


class SitedOracle(Oracle):
    def __init__(self, rounder: Rounder | None, *, locates: bool = False) -> None:
        """With `locates`, sites have their source lines, which takes a walk up the stack."""
        super().__init__()
        self._rounder, self._locates = rounder, locates
        self._perturbs = isinstance(rounder, Perturbation)
        self.audits = rounder is None

    def _at_site(self, wide: torch.Tensor, dtype: torch.dtype, rounded: Rounded) -> torch.Tensor:
        format_ = dtype_name(dtype)
        if self._rounder is None or format_ not in SIGNIFICANT_BITS or not wide.numel():
            return wide
        site = RoundingSite(_users_line() if self._locates else None, format_, rounded)
        with np.errstate(all="ignore"):
            values = self._rounder(site, given := wide.numpy())
        if values is given:
            return wide
        changed = torch.from_numpy(np.asarray(values))
        is_alike = changed.stride() == wide.stride() and changed.dtype == wide.dtype
        return changed if is_alike else torch.empty_like(wide).copy_(changed)

    def disturb_input(
        self, op: Operator, args: Sequence[Any], tensor: torch.Tensor, wide: torch.Tensor
    ) -> torch.Tensor:
        if self._rounder is None:
            return wide
        if op.name in arithmetic.PRODUCTS:
            if any(tensor is factor for factor in arithmetic.operands(op.name, args)):
                return self._at_site(wide, tensor.dtype, Rounded.OPERAND)
        keeps_error = op.name in arithmetic.RELATIVE or arithmetic.is_exact(op.name, args)
        if self._perturbs and not keeps_error:
            return self._at_site(wide, tensor.dtype, Rounded.RESULT)  # it may cancel inside
        return wide

    def disturb_result(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        if self._rounder is None:
            return wide
        if op.name in arithmetic.CASTS:
            narrows = arithmetic.narrows(args[op.name == "copy"], dtype)
            return self._at_site(wide, dtype, Rounded.CAST) if narrows else wide
        exact = arithmetic.is_exact(op.name, args)
        return wide if exact else self._at_site(wide, dtype, Rounded.RESULT)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._perturbs and (parts := in_parts(func, args)):
            with self:
                return parts(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


class KernelOracle(SitedOracle):
    def __init__(self, rounder: Rounder | None, *, locates: bool = False) -> None:
        super().__init__(rounder, locates=locates)
        self.obstacle: str | None = None  # why this is not the kernel's own arithmetic, as a clause
        self.makes_floats = False  # from Python's numbers, which pass for exact constants

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self.audits and is_under_compile():
            self.obstacle = "it runs code that torch.compile generated"
        if self.audits and func is torch.ops.aten.lift_fresh.default and has_shadow(args[0]):
            self.makes_floats = True
            # `Tensor.numpy` leaves a storage unresizable.
            if any(not one.resizable() for one in set(self._shadows) - self.rounded_storages):
                self.obstacle = "it computes in NumPy"
        if is_custom(func) and not operator(func).composite:
            if has_python_body(func, ("CUDA", "CPU")):
                with self:
                    return run_body(func, args, kwargs or {})
            self.obstacle = f"{func} is native code"
        if self._perturbs and not operator(func).is_view:
            self.require_current(flat(args))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def require_current(self, tensors: Sequence[torch.Tensor]) -> None:
        """Code that writes through `data_ptr()` or NumPy leaves a shadow behind its tensor."""
        for tensor in (one.detach() for one in tensors if has_shadow(one) and not one.is_complex()):
            wide, info = self.wide(tensor), torch.finfo(tensor.dtype)
            if torch.equal(wide.to(tensor.dtype), tensor):
                continue
            apart = (wide - tensor).abs_() > wide.abs() * info.eps + info.tiny
            if ((apart | wide.isnan()) & tensor.isfinite()).any():
                self.obstacle = "native code writes to its tensors"


def _users_line() -> SourceLine | None:
    """None in autograd's own formulas."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__") != "kernelgauge.call":
        if is_users_file(frame.f_code.co_filename):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None
