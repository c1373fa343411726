"""Run one side of a comparison, the kernel or the reference, on a sample, and keep what it gave."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.call import Call, differentiable, mutated
from kernelgauge.generate.build import build_upstream, seeded
from kernelgauge.generate.copies import (
    map_tensors,
    private_copy,
    raw_bytes,
    tensors,
)
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.judge.outputs import Outputs, alike_in_shape
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import DeclarationError, KernelFault, describe, leaves_unchecked
from kernelgauge.model.op import Op
from kernelgauge.model.tree import GRAD, leaves, map_leaves
from kernelgauge.trial.calls.returned import as_tensor, result_leaves


def _without_history(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """Detach a tensor that an update in place has tied to the last call's graph."""
    if tensor.is_leaf:
        return tensor
    return tensor.detach().requires_grad_(getattr(like, "requires_grad", False))


def carry(op: Op, inputs: dict[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs`, with the `mutates` inputs of the step before in place of its own."""
    if not all(tensor.is_leaf for tensor in tensors(mutated(op, before)).values()):
        own = leaves(inputs)
        before = map_tensors(lambda path, tensor: _without_history(tensor, own.get(path)), before)
    state = mutated(op, before)
    merged = map_leaves(lambda path, leaf: state.get(path, leaf), inputs)
    return merged | {name: before[name] for name in op.mutates if name in before}


def refill(inputs: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`values`, moved into the memory of `inputs` wherever a tensor of the same form is there."""
    old = tensors(inputs)

    def move(path: str, new: torch.Tensor) -> torch.Tensor:
        there = old.get(path)
        if there is None or form_of(there) != form_of(new):
            return new
        raw_bytes(there).copy_(raw_bytes(new))
        torch.autograd.graph.increment_version(there)  # as any in-place write of a user's would
        return _without_history(there, new).requires_grad_(new.requires_grad)

    return map_tensors(move, values)


def form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    size = tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), size


def _fitted(grad: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    return (grad if grad.shape == end.shape else grad.reshape(end.shape)).to(end.device, end.dtype)


def _plain_copy(_: str, grad: torch.Tensor) -> torch.Tensor:
    return private_copy(grad)


class Side:
    """One function on its own copies of a sample's inputs."""

    def __init__(
        self,
        op: Op,
        function: Callable[..., Any],
        sample: Sample,
        device: torch.device,
        mode: DispatchMode | None = None,
        *,
        draws_upstream: bool = False,
    ) -> None:
        """The side that runs first `draws_upstream` gradients, and stores them in the sample."""
        self._op, self._function, self._sample = op, function, sample
        self._device, self._dispatch, self._draws_upstream = device, mode, draws_upstream
        self._oracle = mode if isinstance(mode, Oracle) else None
        self.contiguous_upstream = False
        self.copy_upstream: Callable[[str, torch.Tensor], torch.Tensor] = _plain_copy
        self.before_forward: Callable[[dict[str, Any]], None] = lambda _: None
        self.after_forward: Callable[[Outputs], None] = lambda _: None

    def run(self, *, carried: bool = True) -> list[Outputs]:
        steps: list[Outputs] = []
        for step, inputs in enumerate(self._sample.steps, 1):
            inputs = private_copy(inputs)
            if oracle := self._oracle:
                inputs = map_leaves(lambda _, leaf: oracle.disturb_argument(leaf), inputs)
            if steps and carried:
                inputs = carry(self._op, inputs, steps[-1].inputs)
            steps.append(self.call(inputs, step))
        return steps

    def call(self, inputs: dict[str, Any], step: int) -> Outputs:
        op, case = self._op, self._sample.case
        for index, tensor in enumerate(differentiable(inputs).values()):
            if case.frozen >> index & 1:
                tensor.requires_grad_(False)
        outputs = Outputs(inputs=inputs)
        intact = self._sample.steps[step - 1] if op.select else {}
        scratch = {name: private_copy(intact[name]) for name in op.clobbers if name in intact}
        self._trust([inputs, scratch])
        self.before_forward(inputs)
        with seeded(case.seed + step, self._device), torch.enable_grad():
            call = Call(op, inputs)
            with self._mode(backward=False):
                outputs.result = call.forward(self._function)
                selected = self._select(outputs.result, call.arguments | scratch)
            named = {} if selected is None else result_leaves(selected, inputs)
            self._keep(outputs, named | mutated(op, call.arguments))
            self.after_forward(outputs)
            if call.leaves:
                ends = {
                    name: tensor for name, tensor in tensors(named).items() if tensor.requires_grad
                }
                self._backward(outputs, call, ends | call.updated(), step)
        return outputs

    def _trust(self, given: Any) -> None:
        if self._oracle is not None:
            self._oracle.shadows.trust(tensors(given).values())

    @contextlib.contextmanager
    def _mode(self, backward: bool) -> Iterator[None]:
        if self._oracle is None:
            with self._dispatch or contextlib.nullcontext():
                yield
            return
        self._oracle.in_backward = backward
        # Fused attention would hide its products from the noise, and has no float64 form on a GPU.
        with sdpa_kernel(SDPBackend.MATH), self._oracle:
            yield

    def _select(self, result: Any, inputs: dict[str, Any]) -> Any:
        op = self._op
        if op.select is None:
            return result
        try:
            return op.select(result, inputs)
        except Exception as error:
            if isinstance(error, KernelFault) or leaves_unchecked(error):
                raise
            if (
                self._function is op.kernel
                and op.reference is not None
                and not self._draws_upstream
            ):
                raise  # it took the reference's result, so the kernel's is at fault
            raise DeclarationError(f"`select` raised {describe(error)}") from error

    def _keep(self, outputs: Outputs, named: Mapping[str, Any]) -> None:
        for name, given in named.items():
            leaf = as_tensor(given)
            outputs.live[name] = outputs.values[name] = leaf
            if leaf is not given:
                outputs.converted.add(name)
            if leaf is not given and isinstance(given, np.ndarray):  # NumPy has no shadows
                outputs.arrays.add(name)
                outputs.values[name] = leaf.to(WIDER.get(leaf.dtype) if self._oracle else None)
            elif isinstance(leaf, torch.Tensor):
                dense = leaf.detach() if leaf.layout == torch.strided else leaf.detach().to_dense()
                outputs.values[name] = (self._oracle.wide(dense) if self._oracle else dense).clone()
            if getattr(self._oracle, "overflowed", False):
                outputs.overflowed.add(name)

    def _backward(
        self, outputs: Outputs, call: Call, ends: Mapping[str, torch.Tensor], step: int
    ) -> None:
        sample = self._sample
        outputs.is_differentiable = bool(ends)
        if self._draws_upstream:
            self._draw_upstream(ends, step)
        given = {name: grad for (at, name), grad in sample.upstream.items() if at == step}
        if not given:
            return
        for name, stored in given.items():
            if name in ends and alike_in_shape(ends[name], stored):
                outputs.upstream[name] = (
                    stored.clone(memory_format=torch.contiguous_format)
                    if self.contiguous_upstream
                    else self.copy_upstream(name, stored)
                )
        self._trust(outputs.upstream)
        with self._mode(backward=True):
            # A result of the wrong dtype or rank is a finding of its own, and must hide no other.
            upstream = [_fitted(grad, ends[name]) for name, grad in outputs.upstream.items()]
            grads = call.backward([ends[name] for name in outputs.upstream], upstream)
        for (path, leaf), grad in zip(call.leaves.items(), grads, strict=True):
            outputs.gradients.add(path + GRAD)
            if grad is None:
                outputs.missing.add(path + GRAD)
            self._keep(outputs, {path + GRAD: torch.zeros_like(leaf) if grad is None else grad})

    def _draw_upstream(self, ends: Mapping[str, torch.Tensor], step: int) -> None:
        sample = self._sample
        used = [at for at in range(len(ends)) if not sample.case.unused >> at % 8 & 1]
        for index, (name, end) in enumerate(ends.items()):
            stored = sample.upstream.pop((step, name), None)
            if used and index not in used:
                continue
            if stored is None or (stored.shape, stored.dtype) != (end.shape, end.dtype):
                stored = build_upstream(sample.case, step, index, end)
            sample.upstream[step, name] = stored
