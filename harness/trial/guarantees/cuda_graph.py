"""A call can be captured in a CUDA graph, and replayed on new values, also after other calls."""

from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.call import Call, differentiable, mutated
from kernelgauge.generate.build import build_earlier, build_sample, seeded
from kernelgauge.generate.copies import map_tensors, private_copy, raw_bytes, tensors
from kernelgauge.model.case import Case
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.model.tree import leaves
from kernelgauge.trial.calls.sides import form_of
from kernelgauge.trial.guarantees.probe import Probe
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import required_rejection

BREACH: Final = "Captured in a CUDA graph and replayed twice, on new values"
_ALL_FROZEN: Final = (1 << 62) - 1


def vary(op: Op, case: Case, index: int) -> Case:
    """`second_call` here means that the op's largest call comes between capture and replay.

    That is what makes a cached workspace grow, so a search must do it before any other case.
    """
    grows = index == 0 and Guarantee.CUDA_GRAPH in op.guarantees
    frozen = _ALL_FROZEN if op.mutates else case.frozen
    return replace(case, unused=0, frozen=frozen, second_call=grows)


def _ends(result: Any) -> list[torch.Tensor]:
    return list(
        {id(tensor): tensor for tensor in tensors(result).values() if tensor.requires_grad}.values()
    )


def _eager(op: Op, inputs: dict[str, Any]) -> None:
    call = Call(op, private_copy(inputs))
    if ends := _ends(call.forward(op.kernel)):
        call.backward(ends, [torch.ones_like(end) for end in ends])


class _Graphs:
    """The forward and the backward pass, captured as `torch.cuda.make_graphed_callables` does."""

    def __init__(self, op: Op, inputs: dict[str, Any]) -> None:
        cuda = bridge.cuda_module()
        side = cuda.Stream()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            _eager(op, inputs)
        cuda.current_stream().wait_stream(side)
        self.inputs = inputs  # a graph does not keep them alive
        call = Call(op, inputs)
        self.forward, self.backward = cuda.CUDAGraph(), cuda.CUDAGraph()
        pool = cuda.graph_pool_handle()
        with bridge.capturing(self.forward, pool):
            self.result = call.forward(op.kernel)
        self.ends = _ends(self.result) if call.leaves else []
        self.upstream = [
            torch.zeros(end.shape, dtype=end.dtype, device=end.device) for end in self.ends
        ]
        if self.ends:
            with bridge.capturing(self.backward, pool):
                self.gradients = call.backward(self.ends, self.upstream)

    def replay_unjudged(self) -> None:
        """Replay once, so that the replay which is judged meets the state that this leaves."""
        self.forward.replay()
        for upstream in self.upstream:
            upstream.fill_(1)
        if self.ends:
            self.backward.replay()


class _Replayed(torch.autograd.Function):
    """Ties the graphs' results to the caller's inputs, once the forward pass has been replayed."""

    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graphs = graphs
        return tuple(end.detach().clone() for end in graphs.ends)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for static, grad in zip(ctx.graphs.upstream, upstream, strict=True):
            static.copy_(grad)
        ctx.graphs.backward.replay()
        return None, *(None if grad is None else grad.clone() for grad in ctx.graphs.gradients)


def _load(static: dict[str, Any], inputs: dict[str, Any]) -> None:
    for there, here in zip(tensors(static).values(), tensors(inputs).values(), strict=True):
        raw_bytes(there).copy_(raw_bytes(here))


def _differ_only_in_values(first: dict[str, Any], second: dict[str, Any]) -> bool:
    def form(leaf: Any) -> Any:
        return form_of(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf)

    return list(map(form, leaves(first).values())) == list(map(form, leaves(second).values()))


def _largest(probe: Probe) -> list[dict[str, Any]]:
    """The inputs of the call to make between capture and replay, if the case has one."""
    op, case = probe.op, probe.case
    if not case.second_call:
        return []
    sizes = {name: size for name, size in op.params.items() if isinstance(size, Size)}
    for share in (1, 2, 4):
        params = {**case.params} | {
            name: max(size.high // share // size.multiple_of * size.multiple_of, case.params[name])
            for name, size in sizes.items()
        }
        if holds(op.where, params) and not required_rejection(op, params):
            return build_sample(op, Case(params, case.dtype), probe.platform.device).steps
    return []


def test(probe: Probe) -> Trial | None:
    op, device, given = probe.op, probe.platform.device, probe.sample.steps[0]
    is_dense = all(tensor.layout == torch.strided for tensor in tensors(given).values())
    if probe.platform.gpu_for(op) is None or not is_dense or probe.is_empty:
        return None
    other, between = build_earlier(op, probe.case, device), _largest(probe)
    other = other if _differ_only_in_values(other, given) else given

    def replayed(**inputs: Any) -> Any:
        _load(static := private_copy(inputs), other)
        graphs = _Graphs(op, static)
        for step in between:
            _eager(op, step)
        _load(static, other)
        graphs.replay_unjudged()
        _load(static, inputs)
        with seeded(probe.case.seed + 1, device):
            graphs.forward.replay()
        _load(mutated(op, inputs), mutated(op, static))
        tied = _Replayed.apply(graphs, *differentiable(inputs).values()) if graphs.ends else ()
        ends = dict(zip(map(id, graphs.ends), tied, strict=True))
        return map_tensors(lambda _, tensor: ends.get(id(tensor), tensor.detach()), graphs.result)

    return probe.held_to_plain(replayed, probe.run(replayed))
