"""Oracles that hand each value to a `Rounder`, as a widened Triton kernel does.

`KernelOracle` is the torch half of a kernel's exact run: its wrapper, or all of a plain torch one.
"""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch

from kernelgauge.bridge.memory import elements_of
from kernelgauge.bridge.torch.dispatch.mode import PassiveMode
from kernelgauge.bridge.torch.dispatch.operators import (
    Operator,
    flat,
    has_python_body,
    is_custom,
    operator,
    run_body,
)
from kernelgauge.bridge.torch.dispatch.tracing import is_under_compile
from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.constants import is_short
from kernelgauge.engines.core.sites import Rounded, RoundingSite
from kernelgauge.judge.numerics import ulp
from kernelgauge.judge.oracle import arithmetic
from kernelgauge.judge.oracle.fused import in_parts
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.outside import RoundedTable
from kernelgauge.judge.oracle.rounders import Perturbation
from kernelgauge.judge.oracle.shadows import Shadow, has_shadow
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.places import users_line

_FORMATS: Final = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_HALF_A_STEP: Final = 0.501  # a value that went through float32 may be rounded the other way


class RoundingOracle(Oracle):
    def __init__(
        self, casts: BitCasts, tables: Sequence[RoundedTable] = (), *, locates: bool = False
    ) -> None:
        """`casts` has the rounder. With `locates`, sites have source lines, which takes longer."""
        super().__init__(casts)
        self.sites: set[RoundingSite] = set()
        self._rounder, self._tables, self.locates = casts.rounder, tables, locates
        self._perturbs = isinstance(casts.rounder, Perturbation)

    def meet_outside(self, storage: torch.UntypedStorage, shadow: Shadow) -> None:
        if self._rounder is None:
            super().meet_outside(storage, shadow)
        memory = shadow.memory
        table = next((table for table in self._tables if table.holds(memory)), None)
        if table is None:
            return
        shadow.mirrors = False
        if self._rounder is not None:
            site = RoundingSite(None, table.format, Rounded.KEPT)
            memory.copy_(self._rounded(site, memory))
        if table.unrounded is not None:
            memory[: len(table.unrounded)] = table.unrounded

    def _rounded(self, site: RoundingSite, wide: torch.Tensor) -> torch.Tensor:
        assert self._rounder is not None
        with np.errstate(all="ignore"):
            values = self._rounder(site, given := wide.numpy())
        if values is given:
            return wide
        changed = torch.from_numpy(np.asarray(values))
        is_alike = changed.stride() == wide.stride() and changed.dtype == wide.dtype
        return changed if is_alike else torch.empty_like(wide).copy_(changed)

    def _at_site(self, wide: torch.Tensor, dtype: torch.dtype, rounded: Rounded) -> torch.Tensor:
        if dtype not in _FORMATS or not wide.numel():
            return wide
        site = RoundingSite(users_line() if self.locates else None, _FORMATS[dtype], rounded)
        if self._rounder is None:
            self.sites.add(site)
            return wide
        return self._rounded(site, wide)

    def disturb_constant(self, tensor: torch.Tensor) -> None:
        if self._perturbs and tensor.dtype in _FORMATS:
            wide = self.wide(tensor)
            if not is_short(wide.numpy()):
                wide.copy_(self._at_site(wide, tensor.dtype, Rounded.KEPT))

    def disturb_input(
        self, op: Operator, args: Sequence[Any], tensor: torch.Tensor, wide: torch.Tensor
    ) -> torch.Tensor:
        if op.name in arithmetic.PRODUCTS:
            if any(tensor is factor for factor in arithmetic.operands(op.name, args)):
                return self._at_site(wide, tensor.dtype, Rounded.OPERAND)
        if not self._perturbs or op.name in arithmetic.RELATIVE:
            return wide
        if arithmetic.is_lossless(op.name, args):
            return wide
        return self._at_site(wide, tensor.dtype, Rounded.RESULT)  # it may cancel inside

    def disturb_result(
        self, op: Operator, args: Sequence[Any], wide: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        if op.name in arithmetic.CASTS:
            narrows = arithmetic.narrows(arithmetic.cast_source(op.name, args), dtype)
            return self._at_site(wide, dtype, Rounded.CAST) if narrows else wide
        if arithmetic.is_lossless(op.name, args):
            return wide
        accumulates = dtype.itemsize == 2 and op.written and op.name in arithmetic.ACCUMULATING
        return self._at_site(wide, dtype, Rounded.ACCUMULATOR if accumulates else Rounded.RESULT)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._perturbs and (parts := in_parts(func, args)):
            with self.again():
                return parts(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


class KernelOracle(RoundingOracle):
    """Code under `torch.compile` runs as it was written."""

    audits = False  # whether it looks out for code that bypasses the shadows
    obstacle: str | None = None  # why this is not the kernel's own arithmetic, as a clause
    makes_floats = False  # from Python's numbers, which pass for exact constants
    met_compile = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        op = operator(func)
        if self.audits:
            self._audit(op, args)
        if is_custom(func) and not op.composite:
            if has_python_body(func, ("CUDA", "CPU")):
                with self.again():
                    return run_body(func, args, kwargs or {})
            self.obstacle = f"{func} is native code"
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _audit(self, op: Operator, args: Sequence[Any]) -> None:
        self.met_compile = self.met_compile or is_under_compile()
        if op.name == "lift_fresh" and has_shadow(args[0]):
            self.makes_floats = True
            # `Tensor.numpy` leaves a storage unresizable.
            own = set(self.shadows.storages()) - {storage for storage, _ in self.outside}
            if not all(storage.resizable() for storage in own):
                self.obstacle = "it computes in NumPy"
        elif not op.is_view:
            self.require_current(flat(args))

    def require_current(self, tensors: Sequence[torch.Tensor]) -> None:
        """Native code writes to a tensor and not to its shadow, so the two then differ."""
        for tensor in tensors:
            if has_shadow(tensor) and not tensor.is_complex() and self.shadows.of(tensor).mirrors:
                self._require_alike(tensor.detach(), self.wide(tensor))

    def memory_for_launch(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
        shadow = self.shadows.of_storage(storage, dtype)
        if self.audits and shadow.mirrors:
            self._require_alike(elements_of(storage, dtype), shadow.memory)
        return shadow.memory

    def _require_alike(self, tensor: torch.Tensor, wide: torch.Tensor) -> None:
        if torch.equal(wide.to(tensor.dtype), tensor):
            return
        is_apart = (wide - tensor).abs_() > ulp(wide.contiguous(), tensor.dtype) * _HALF_A_STEP
        if ((is_apart & tensor.isfinite()) | (wide.isnan() & ~tensor.isnan())).any():
            self.obstacle = "native code writes to its tensors"


class CompilingKernelOracle(PassiveMode, KernelOracle):
    """Code under `torch.compile` runs as the Triton kernels that Inductor generates for it."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            raise Unsupported(f"{func} has no float64 form")
        return super().__torch_dispatch__(func, types, args, kwargs)
