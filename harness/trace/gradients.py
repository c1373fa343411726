"""Watch the gradients that reach a call and those that leave it, and change none of them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.bridge.memory import storage_of
from kernelgauge.bridge.modes.snapshots import unobserved
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.generate.copies import tensors
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.tree import GRAD, RESULT, is_under
from kernelgauge.repro.calls.arguments import copied

Gradients = dict[str, torch.Tensor]
Edge = tuple[Any, int]  # an autograd node, and the index of one of its forward results

# How the names of the nodes begin that a wrapper puts around its autograd Function.
_REARRANGING: Final = (
    *("ViewBackward", "UnsafeViewBackward", "ReshapeAliasBackward", "CloneBackward"),
    *("TBackward", "TransposeBackward", "PermuteBackward", "SqueezeBackward", "UnsqueezeBackward"),
)


def edges_of(inputs: dict[str, Any]) -> dict[str, Edge]:
    """Call this before the call. A leaf has no node, and stands for itself."""
    return {
        path: (tensor if tensor.is_leaf else tensor.grad_fn, tensor.output_nr)
        for path, tensor in tensors(inputs).items()
        if tensor.requires_grad
    }


@dataclass(frozen=True)
class _End:
    """A result or an updated input. It refers to nothing of the run, so it goes with the graph."""

    path: str
    index: int  # among the results of its node
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def _ends_by_node(real: Gradients, edges: dict[str, Edge]) -> dict[Any, list[_End]]:
    """Under None are those whose gradient is not theirs to pass on, such as a repeated result."""
    older = {id(node) for node, _ in edges.values()}
    ends: dict[Any, list[_End]] = defaultdict(list)
    for path in sorted(real, key=lambda path: not is_under(path, RESULT)):
        tensor = carrier = real[path]
        base = tensor._base
        # A later update in place drops a view's node from the graph, and keeps that of its base.
        if base is not None and base.grad_fn is not None and id(base.grad_fn) not in older:
            is_reshaped = base.numel() == tensor.numel() and base.dtype == tensor.dtype
            if is_reshaped and base.is_contiguous() and tensor.is_contiguous():
                carrier = base
        node, index = carrier.grad_fn, carrier.output_nr
        is_new = node is not None and id(node) not in older
        if is_new or (tensor.requires_grad and is_under(path, RESULT)):
            is_own = is_new and all(end.index != index for end in ends[node])
            end = _End(path, index, tensor.shape, tensor.dtype, tensor.device)
            ends[node if is_own else None].append(end)
    return ends


def _exits(root: Any, edges: dict[str, Edge]) -> Iterator[tuple[Any, int, str]]:
    """Each node that hands a gradient to an input, with its position there and the input's path.

    Raises LookupError unless the call's graph is one node, with at most views and copies around it.
    The rest of the run may send gradients into a graph of any other form.
    """
    paths = {(id(node), index): path for path, (node, index) in reversed(edges.items())}
    waiting, computing = [root], 0
    while waiting:
        node = waiting.pop()
        if not node.name().startswith(_REARRANGING):
            computing += 1
        if computing > 1:
            raise LookupError
        for at, (following, index) in enumerate(node.next_functions):
            is_leaf = following is not None and following.name().endswith("AccumulateGrad")
            if path := paths.get((id(following.variable if is_leaf else following), index)):
                yield node, at, path
            elif following is not None and not is_leaf:
                waiting.append(following)


def _kept(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or storage_of(gradient) is None:
        return gradient
    with unobserved():
        return copied(gradient.detach())


class GradientWatch:
    """Hands a call's gradients to `then`, once the run's own backward pass of that call is over.

    A repeat before that could change what the pass finds in a kernel's caches. `then` gets a
    function for the upstream gradients, and the gradients of the inputs by name, where the graph
    shows which are this call's alone. Only the first backward pass through a graph is watched.
    """

    def __init__(
        self,
        real: Gradients,
        edges: dict[str, Edge],
        then: Callable[[Callable[[], Gradients], Gradients], None],
        under_way: list["GradientWatch"],
    ) -> None:
        """It is in `under_way` from its first upstream gradient until it has finished."""
        self._then: Any = then
        self._under_way = under_way
        by_node = _ends_by_node(real, edges)
        self._ends = [end for ends in by_node.values() for end in ends]
        by_node.pop(None, None)
        self._arrived: dict[str, torch.Tensor | None] = {}
        self._left: dict[str, torch.Tensor | None] = {}
        self._leaving = 0
        for node, ends in by_node.items():
            node.register_prehook(functools.partial(self._arrive, ends))
        if len(by_node) == 1:
            self._watch_exits(next(iter(by_node)), edges)

    def _watch_exits(self, root: Any, edges: dict[str, Edge]) -> None:
        try:
            exits = list(_exits(root, edges))
        except LookupError:
            return
        if len({path for _, _, path in exits}) == len(exits):  # No input is used twice.
            self._leaving = len(exits)
            for node, at, path in exits:
                node.register_hook(functools.partial(self._leave, at, path))

    @untraced
    def _arrive(self, ends: list[_End], gradients: Sequence[torch.Tensor | None]) -> None:
        if self._then is None:
            return
        if not self._arrived:
            self._under_way.append(self)
            torch.autograd.Variable._execution_engine.queue_callback(self.finish)
        for end in ends:
            self._arrived[end.path] = _kept(gradients[end.index])

    @untraced
    def _leave(self, at: int, path: str, gradients: Sequence[torch.Tensor | None], _: Any) -> None:
        if self._then is not None and self._arrived:
            self._left[path + GRAD] = _kept(gradients[at])
            if len(self._left) == self._leaving:
                self.finish()

    @untraced
    def finish(self) -> None:
        then, self._then = self._then, None
        if then is not None:
            self._under_way.remove(self)
            then(self._upstream, tensors(self._left))
            self._arrived.clear()
            self._left.clear()

    def _upstream(self) -> Gradients:
        """A result that got no gradient is given zeros, as autograd does."""
        upstream = {}
        for end in self._ends:
            gradient = self._arrived.get(end.path)
            if gradient is None:
                gradient = torch.zeros(end.shape, dtype=end.dtype, device=end.device)
            elif storage_of(gradient) is None:
                raise Unsupported("its upstream gradient has no plain storage")
            upstream[end.path] = gradient.reshape(end.shape)
        return upstream
