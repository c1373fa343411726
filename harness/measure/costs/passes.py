"""The inputs and upstream gradients of one workload, shared by every call that is measured."""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelgauge.call import Call, differentiable
from kernelgauge.generate.build import seeded, written_inputs
from kernelgauge.generate.copies import dress_like, map_tensors, tensors
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.op import Op


class Roots(NamedTuple):
    """Where a backward pass starts."""

    outputs: list[torch.Tensor]
    upstream: list[torch.Tensor]


class Passes:
    def __init__(self, op: Op, inputs: dict[str, Any]) -> None:
        self._op = op
        self.inputs = map_tensors(lambda _, tensor: dress_like(tensor.detach(), tensor), inputs)
        self.written = written_inputs(op, self.inputs)
        self.leaves = list(differentiable(self.inputs).values())
        self.upstream: dict[tuple[Any, ...], torch.Tensor] = {}  # made once, for all functions
        self._selected: dict[tuple[str, ...], set[str]] = {}

    def call(self) -> Call:
        return Call(self._op, self.inputs)

    def roots(self, call: Call) -> Roots | None:
        """Where the backward pass of `call` starts, or None if it has nothing to differentiate."""
        result = call.result
        found = {
            path: tensor for path, tensor in tensors(result).items() if tensor.grad_fn is not None
        }
        if found and self._op.select is not None:
            paths = tuple(found)
            if paths not in self._selected:
                self._selected[paths] = self._reached_by_select(self._op.select, result)
            found = {path: found[path] for path in paths if path in self._selected[paths]}
        found = found or call.updated()
        if not found or not self.leaves:
            return None
        return Roots(list(found.values()), [self._upstream(*item) for item in found.items()])

    def _upstream(self, path: str, like: torch.Tensor) -> torch.Tensor:
        key = (path, like.shape, like.dtype, like.device)
        if key not in self.upstream:
            wide = like.dtype if like.dtype.itemsize > 1 else torch.float32
            draw = torch.empty if like.is_meta else torch.randn
            with seeded(zlib.crc32(path.encode()), like.device):  # the same in every process
                drawn = draw(like.shape, dtype=wide, device=like.device)
            self.upstream[key] = drawn.to(like.dtype)
        return self.upstream[key]

    def _reached_by_select(self, select: Callable[..., Any], result: Any) -> set[str]:
        """The results that the defined part depends on. `select` itself is never measured."""
        cut = map_tensors(
            lambda _, tensor: tensor.detach().requires_grad_(tensor.requires_grad), result
        )
        starts = {path: tensor for path, tensor in tensors(cut).items() if tensor.requires_grad}
        with contextlib.suppress(RuntimeError, Unsupported):  # it may need values
            ends = [tensor.sum() for tensor in tensors(select(cut, self.inputs)).values()]
            grads = torch.autograd.grad(
                list(filter(_has_grad, ends)), list(starts.values()), allow_unused=True
            )
            return {path for path, grad in zip(starts, grads, strict=True) if grad is not None}
        return set(starts)


def _has_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad
