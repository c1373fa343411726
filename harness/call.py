"""Call an op's kernel or reference, forward and backward. Checks and benchmarks share this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch

from kernelgauge.generate.build import written_inputs
from kernelgauge.generate.copies import map_tensors, tensors, view_like
from kernelgauge.model.op import Op
from kernelgauge.model.tree import is_under, leaves

FORWARD: Final = "forward"
BACKWARD: Final = "backward"


class _Writable(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, since autograd refuses to update a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return view_like(leaf, leaf)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def differentiable(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The inputs that require grad, each under the first of its paths."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, tensor in tensors(inputs).items():
        if tensor.requires_grad:
            found.setdefault(id(tensor), (path, tensor))
    return dict(found.values())


def mutated(op: Op, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of the `mutates` inputs, by path."""
    found = leaves(inputs).items() if op.mutates else ()
    return {path: leaf for path, leaf in found if any(is_under(path, at) for at in op.mutates)}


class Call:
    """One forward pass and its backward pass. The constructor does all that is not to be timed."""

    def __init__(self, op: Op, inputs: dict[str, Any]) -> None:
        self._op = op
        self.leaves = differentiable(inputs)
        self.arguments = _writable(op, inputs) if self.leaves else inputs
        self.result: Any = None
        self._before = {path: tensor.grad_fn for path, tensor in self._mutated_tensors().items()}

    def _mutated_tensors(self) -> dict[str, torch.Tensor]:
        return tensors(mutated(self._op, self.arguments))

    def forward(self, function: Callable[..., Any]) -> Any:
        self.result = function(**self.arguments)
        return self.result

    def updated(self) -> dict[str, torch.Tensor]:
        """The `mutates` inputs whose update autograd recorded, so that a gradient can arrive."""
        return {
            path: tensor
            for path, tensor in self._mutated_tensors().items()
            if tensor.requires_grad and tensor.grad_fn is not self._before.get(path)
        }

    def backward(
        self, outputs: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor | None, ...]:
        """A gradient for each of `leaves`, or None where none arrives."""
        if not outputs:
            return (None,) * len(self.leaves)
        return torch.autograd.grad(outputs, [*self.leaves.values()], upstream, allow_unused=True)


def _writable(op: Op, inputs: dict[str, Any]) -> dict[str, Any]:
    written = {
        id(tensor)
        for tensor in written_inputs(op, inputs).values()
        if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)
    }
    if not written:
        return inputs
    return map_tensors(
        lambda _, tensor: _Writable.apply(tensor) if id(tensor) in written else tensor, inputs
    )
