"""How large a workload is, found without allocating it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kernelgauge import bridge
from kernelgauge.generate.copies import tensors
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import KernelFault, Unsupported


@dataclass(frozen=True)
class WorkloadSize:
    """The size of the inputs, and of the reference's two passes as far as they could run."""

    input_bytes: int
    input_elements: int
    output_bytes: int = 0
    peak_bytes: int = 0
    flops: int = 0
    operators: int = 0


def size_of_inputs(plan: DryRunPlan) -> WorkloadSize | None:
    """Measure the inputs in a dry run. Return None if the builder needs values."""
    with contextlib.suppress(Unsupported), Tracer(plan).dry_run() as passes:
        given = tensors(passes.inputs).values()
        elements = sum(tensor.numel() for tensor in given)
        return WorkloadSize(
            sum(tensor.numel() * tensor.element_size() for tensor in given), elements
        )
    return None


class _CountingTracer(Tracer):
    def __init__(self, plan: DryRunPlan, most_operators: int) -> None:
        super().__init__(plan, records=True)
        self.operators, self._most = 0, most_operators

    def op(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if not op.is_view:
            self.operators += 1
        if self.operators > self._most:
            raise Unsupported("it has too many operators")
        return super().op(op, args, kwargs, run)


def with_reference(plan: DryRunPlan, inputs: WorkloadSize, most_operators: int) -> WorkloadSize:
    """Add the reference's needs to `inputs`. Its dry run stops just beyond `most_operators`."""
    op = replace(plan.op, kernel=plan.op.reference or plan.op.kernel)
    tracer = _CountingTracer(replace(plan, op=op), most_operators)
    with contextlib.suppress(Unsupported, KernelFault, *bridge.COMPILE_ERRORS):
        tracer.trace()
    passes = tracer.passes.values()
    return replace(
        inputs,
        output_bytes=sum(sum(traced.sinks.values()) for traced in passes),
        peak_bytes=sum(traced.peak for traced in passes),
        flops=sum(operator.dot_flops for traced in passes for operator in traced.torch_ops),
        operators=tracer.operators,
    )
