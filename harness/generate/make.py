"""The `make` object that a builder receives."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, Literal

import numpy as np
import torch

from kernelgauge.generate import values
from kernelgauge.generate.layouts import lay_out
from kernelgauge.model.case import PLAIN, TensorSpec
from kernelgauge.model.errors import DeclarationError

# In a dry run, integer tensors up to this many elements keep their values: they are lengths and
# indices, which decide what a kernel touches.
REAL_INTEGERS: Final = 1 << 22


def _shape(call: str, dims: Sequence[Any]) -> tuple[int, ...]:
    if len(dims) == 1 and isinstance(dims[0], Sequence):
        dims = dims[0]
    try:
        shape = tuple(map(operator.index, dims))
    except TypeError:
        raise DeclarationError(f"{call}: sizes must be whole numbers, not {tuple(dims)}") from None
    if any(n < 0 for n in shape):
        raise DeclarationError(f"{call}: negative size in {shape}")
    return shape


class Make:
    """Makes a builder's tensors. The harness chooses their values and layouts."""

    dtype: torch.dtype
    device: torch.device
    step: int  # from 1

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        step: int,
        seed: Sequence[int],
        specs: Sequence[TensorSpec] | None,
    ) -> None:
        """Internal. With no `specs`, the tensors are typical ones, for a workload."""
        self.dtype, self.device, self.step = dtype, device, step
        self._seed, self._specs = seed, specs
        self._calls = 0
        self._made: list[tuple[torch.Tensor, TensorSpec]] = []

    def tensor(
        self,
        *shape: Any,
        grad: bool = False,
        dtype: torch.dtype | None = None,
        low: float | None = None,
        high: float | None = None,
        contiguous: bool | Literal["rows"] = False,
    ) -> torch.Tensor:
        """Finite floats in [low, high]. `contiguous="rows"` fixes only the last stride."""
        dims, dtype = _shape("make.tensor", shape), dtype or self.dtype
        if not dtype.is_floating_point:
            raise DeclarationError(f"make.tensor makes floats: use make.integers for {dtype}")
        if contiguous not in (True, False, "rows"):
            raise DeclarationError("make.tensor: contiguous must be True, False or 'rows'")
        if self._specs is None:
            return self._typical(dims, dtype, low, high).requires_grad_(grad)
        spec = self._specs[len(self._made) % len(self._specs)]
        if contiguous and contiguous != "rows":
            spec = replace(spec, layout=PLAIN.layout)
        rng = self._rng()
        made = values.fill(spec.values, dims, dtype, rng, low, high).to(self.device)
        made = lay_out(made, spec.layout, rng, whole_rows=contiguous == "rows")
        self._made.append((made, spec))
        return made.requires_grad_(grad)

    def integers(
        self, *shape: Any, low: int, high: int, dtype: torch.dtype = torch.int64
    ) -> torch.Tensor:
        """Contiguous integers with `low <= v < high`."""
        dims = _shape("make.integers", shape)
        count = math.prod(dims)
        if low >= high and count:
            raise DeclarationError(f"make.integers: no integer has {low} <= v < {high}")
        if dtype != torch.bool and not dtype.is_floating_point:
            if low < torch.iinfo(dtype).min or high - 1 > torch.iinfo(dtype).max:
                raise DeclarationError(f"make.integers: {dtype} cannot hold [{low}, {high})")
        if self.device.type == "meta" and count > REAL_INTEGERS:
            return torch.empty(dims, dtype=dtype, device=self.device)
        return self._place(self._integers(count, low, high).reshape(dims), dtype)

    def offsets(self, segments: int, total: int) -> torch.Tensor:
        """`segments + 1` rising int64 bounds from 0 to `total`. Segments may be empty."""
        if segments < 0 or total < 0 or (total and not segments):
            raise DeclarationError(f"make.offsets: {segments} segments cannot hold {total} items")
        cuts = np.sort(self._integers(max(segments - 1, 0), 0, total + 1))
        return self._place(np.concatenate([[0], cuts, [total]])[: segments + 1], torch.int64)

    def _rng(self) -> np.random.Generator:
        # One stream a call, so that shrinking one tensor leaves the others as they were.
        self._calls += 1
        return np.random.default_rng([*self._seed, self.step, self._calls])

    def _integers(self, count: int, low: int, high: int) -> np.ndarray:
        rng = self._rng()
        drawn = rng.integers(low, high, count) if count else np.zeros(0, np.int64)
        kind = rng.random()
        if self._specs is None or not count or kind < 0.5:
            return drawn
        if kind < 0.7:  # the two ends of the range, often
            return np.where(rng.random(count) < 0.5, rng.choice([low, high - 1], count), drawn)
        if kind < 0.8:  # a few values, so that most groups are empty
            return rng.choice(drawn[:3], count)
        if kind < 0.85:
            return np.sort(drawn)
        return np.full(count, rng.choice([low, high - 1, drawn[0]]))

    def _place(self, array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        device = "cpu" if self.device.type == "meta" else self.device
        return torch.tensor(array).to(device, dtype)

    def _typical(
        self, shape: tuple[int, ...], dtype: torch.dtype, low: float | None, high: float | None
    ) -> torch.Tensor:
        """Normal values, drawn on the device: a workload may not fit in host memory."""
        first, last = values.bounds(dtype, low, high)
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        generator = torch.Generator(self.device).manual_seed(int(self._rng().integers(1 << 62)))
        drawn = dtype if dtype.itemsize > 1 else torch.float16
        made = torch.randn(shape, dtype=drawn, device=self.device, generator=generator)
        if first >= 0 or last <= 0:
            made.abs_().mul_(1 if first >= 0 else -1)
        made.mul_(min(1.0, (last - first) / 4)).add_(min(max(0.0, first), last))
        return made.clamp_(first, last).to(dtype)
