"""The `make` object that a builder receives."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, Literal

import numpy as np
import torch

from kernelgauge.generate import float4, values
from kernelgauge.generate.float4 import FLOAT4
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


def _require_room(call: str, dtype: torch.dtype, low: int, high: int) -> None:
    if dtype in (FLOAT4, values.E8M0):
        raise DeclarationError(f"{call} makes integers: use make.tensor for {dtype}")
    if dtype != torch.bool and not dtype.is_floating_point:
        if low < torch.iinfo(dtype).min or high - 1 > torch.iinfo(dtype).max:
            raise DeclarationError(f"{call}: {dtype} cannot hold [{low}, {high})")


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
        self._ranges: dict[torch.UntypedStorage, tuple[float | None, float | None]] = {}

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
        if grad and dtype in (FLOAT4, values.E8M0):
            raise DeclarationError(f"make.tensor: {dtype} cannot hold a gradient: drop grad=True")
        if self._specs is None:
            return self._typical(dims, dtype, low, high).requires_grad_(grad)
        spec = self._specs[len(self._made) % len(self._specs)]
        if contiguous and contiguous != "rows":
            spec = replace(spec, layout=PLAIN.layout)
        rng = self._rng()
        made = values.fill(spec.values, dims, dtype, rng, low, high).to(self.device)
        made = lay_out(made, spec.layout, rng, whole_rows=contiguous == "rows")
        self._made.append((made, spec))
        self._ranges[made.untyped_storage()] = low, high
        return made.requires_grad_(grad)

    def integers(
        self, *shape: Any, low: int, high: int, dtype: torch.dtype = torch.int64
    ) -> torch.Tensor:
        """Contiguous integers with `low <= v < high`."""
        dims = _shape("make.integers", shape)
        count = math.prod(dims)
        if low >= high and count:
            raise DeclarationError(f"make.integers: no integer has {low} <= v < {high}")
        _require_room("make.integers", dtype, low, high)
        if self.device.type == "meta" and count > REAL_INTEGERS:
            return torch.empty(dims, dtype=dtype, device=self.device)
        return self._place(self._integers(count, low, high).reshape(dims), dtype)

    def offsets(self, segments: int, total: int) -> torch.Tensor:
        """`segments + 1` rising int64 bounds from 0 to `total`. Segments may be empty."""
        if segments < 0 or total < 0 or (total and not segments):
            raise DeclarationError(f"make.offsets: {segments} segments cannot hold {total} items")
        cuts = np.sort(self._integers(max(segments - 1, 0), 0, total + 1))
        return self._place(np.concatenate([[0], cuts, [total]])[: segments + 1], torch.int64)

    def indices(
        self, count: int, high: int, padding: int | None = None, dtype: torch.dtype = torch.int64
    ) -> torch.Tensor:
        """Distinct values in `[0, high)`, both ends often. With `padding`, some are that."""
        count, high = _shape("make.indices", (count, high))
        if count > high and padding is None:
            raise DeclarationError(f"make.indices: [0, {high}) has no {count} distinct values")
        _require_room("make.indices", dtype, min(padding or 0, 0), max(high, (padding or 0) + 1))
        rng, chosen = self._rng(), self._distinct(min(count, high), high)
        if padding is not None:
            chosen = np.append(chosen, np.full(count - len(chosen), padding))
            if self._specs is not None:
                share = rng.choice([0, 0.25, 0.25, 0.5, 1], p=[0.2, 0.25, 0.25, 0.2, 0.1])
                chosen = np.where(rng.random(count) < share, padding, rng.permutation(chosen))
        return self._place(chosen, dtype)

    def block_table(
        self,
        lengths: torch.Tensor | Sequence[int],
        block_size: int,
        blocks: int,
        width: int | None = None,
        padding: int = -1,
        dtype: torch.dtype = torch.int32,
    ) -> torch.Tensor:
        """A row for each sequence: the distinct blocks that hold its tokens, then `padding`."""
        sizes = _shape(
            "make.block_table",
            lengths.tolist() if isinstance(lengths, torch.Tensor) else list(lengths),
        )
        if block_size < 1:
            raise DeclarationError(f"make.block_table: a block cannot hold {block_size} tokens")
        needed = -(-np.array(sizes, np.int64) // block_size)
        total, most = int(needed.sum()), int(needed.max(initial=0))
        if total > blocks:
            raise DeclarationError(
                f"make.block_table: the sequences need {total} blocks, of {blocks}"
            )
        if width is not None and width < most:
            raise DeclarationError(f"make.block_table: a sequence needs {most} blocks, of {width}")
        _require_room("make.block_table", dtype, min(padding, 0), max(blocks, padding + 1))
        table = np.full((len(sizes), most if width is None else width), padding)
        table[np.arange(table.shape[1]) < needed[:, None]] = self._distinct(total, blocks)
        return self._place(table, dtype)

    def _distinct(self, count: int, high: int) -> np.ndarray:
        """Distinct values in `[0, high)`, often with both ends among them.

        A workload has the ends first and last, since a dry run always samples those programs.
        """
        rng = self._rng()
        chosen = rng.choice(high, count, replace=False)
        places = (-1, 0) if self._specs is None else rng.permutation(count)[:2]
        for place, end in reversed(list(zip(places, (high - 1, 0), strict=False))):
            if count and (self._specs is None or rng.random() < 0.6):
                chosen[chosen == end] = chosen[place]
                chosen[place] = end
        return chosen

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
        drawn, spread = dtype, 1.0
        if dtype == FLOAT4:
            shape, drawn, spread = (*shape, 2), torch.float16, values.FLOAT4_SPREAD
        elif dtype == values.E8M0:
            drawn = torch.float32  # Its range is beyond that of float16.
        elif dtype.itemsize == 1:
            drawn = torch.float16
        made = torch.randn(shape, dtype=drawn, device=self.device, generator=generator)
        if first >= 0 or last <= 0:
            made.abs_().mul_(1 if first >= 0 else -1)
        made.mul_(min(spread, (last - first) / 4)).add_(min(max(0.0, first), last))
        made.clamp_(first, last)
        return float4.packed(made) if dtype == FLOAT4 else made.to(dtype)
