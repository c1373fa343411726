"""Run a function's forward and backward passes apart, on one workload's inputs."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.generate.build import written_inputs
from kernelgauge.generate.copies import dress_like, map_tensors, tensors, view_like
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.op import Op

FORWARD: Final = "forward"
BACKWARD: Final = "backward"


class Writable(torch.autograd.Function):
    """The same memory, but no leaf: autograd refuses an update in place of a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return view_like(leaf, leaf)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


@dataclass(frozen=True)
class Roots:
    """Where a backward pass starts."""

    outputs: list[torch.Tensor]
    upstream: list[torch.Tensor]


class Passes:
    def __init__(self, op: Op, inputs: Mapping[str, Any]) -> None:
        self._op = op
        self.inputs = map_tensors(lambda _, one: dress_like(one.detach(), one), inputs)
        self.written = written_inputs(op, self.inputs)
        self.leaves = list(dict.fromkeys(filter(_has_grad, tensors(self.inputs).values())))
        self.upstream: dict[tuple[Any, ...], torch.Tensor] = {}  # made once, for all functions
        self._in_place = {
            path
            for path, one in self.written.items()
            if one.requires_grad and not isinstance(one, torch.nn.Parameter)
        }
        self._selected: dict[tuple[str, ...], set[str]] = {}

    def arguments(self) -> Mapping[str, Any]:
        """The keywords for one forward call."""
        if not self._in_place:
            return self.inputs
        return map_tensors(
            lambda path, one: Writable.apply(one) if path in self._in_place else one, self.inputs
        )

    def roots(self, arguments: Mapping[str, Any], result: Any) -> Roots | None:
        """None if the call has nothing to differentiate."""
        found = {path: one for path, one in tensors(result).items() if one.grad_fn is not None}
        if found and self._op.select is not None:
            paths = tuple(found)
            if paths not in self._selected:
                self._selected[paths] = self._reached_by_select(self._op.select, result)
            found = {path: found[path] for path in paths if path in self._selected[paths]}
        if not found and self._in_place:
            updated = {path: tensors(arguments)[path] for path in sorted(self._in_place)}
            found = {path: one for path, one in updated.items() if not _is_untouched(one)}
        if not found or not self.leaves:
            return None
        return Roots(list(found.values()), [self._upstream(*item) for item in found.items()])

    def backward(self, roots: Roots) -> tuple[torch.Tensor | None, ...]:
        return torch.autograd.grad(roots.outputs, self.leaves, roots.upstream, allow_unused=True)

    def _upstream(self, path: str, like: torch.Tensor) -> torch.Tensor:
        key = (path, like.shape, like.dtype, like.device)
        if key not in self.upstream:
            wide = like.dtype if like.dtype.itemsize > 1 else torch.float32
            draw = torch.empty if like.is_meta else torch.randn
            self.upstream[key] = draw(like.shape, dtype=wide, device=like.device).to(like.dtype)
        return self.upstream[key]

    def _reached_by_select(self, select: Callable[..., Any], result: Any) -> set[str]:
        """The results that the defined part depends on. `select` itself is never measured."""
        cut = map_tensors(lambda _, one: one.detach().requires_grad_(one.requires_grad), result)
        starts = {path: one for path, one in tensors(cut).items() if one.requires_grad}
        with contextlib.suppress(RuntimeError, Unsupported):  # it may need values
            ends = [one.sum() for one in tensors(select(cut, self.inputs)).values()]
            grads = torch.autograd.grad(
                list(filter(_has_grad, ends)), list(starts.values()), allow_unused=True
            )
            return {path for path, grad in zip(starts, grads, strict=True) if grad is not None}
        return set(starts)


def _has_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


def _is_untouched(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is None or Writable.__name__ in tensor.grad_fn.name()
