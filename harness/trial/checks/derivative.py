"""With no reference: gradients that are not the derivative of the kernel's own results."""

from collections.abc import Iterator

from kernelgauge.generate.copies import tensors
from kernelgauge.generate.float4 import FLOAT4
from kernelgauge.model.case import PLAIN
from kernelgauge.model.findings import Cause, Finding, Kind
from kernelgauge.trial.records import CallRecord


def check(record: CallRecord) -> Iterator[Finding]:
    derivatives, outputs = record.derivatives, record.outputs
    if derivatives is None:
        return
    for name, actual in tensors(outputs.values).items():
        if name not in outputs.gradients or not actual.numel():
            continue
        exact = None if derivatives.obstacle(name) else derivatives.exact_gradient(name)
        if exact is not None and (fault := derivatives.fault(name, exact)):
            message = f"{name} is not the derivative of the kernel's own results: {fault}."
            yield Finding(Kind.GRADIENT, message, name, cause=Cause.LOGIC)
        elif _has_ordinary_values(record) and not actual.isfinite().all():
            if exact is None or exact.to(actual.dtype).isfinite().all():
                message = f"{name} holds NaN or infinity, though inputs and results are finite."
                yield Finding(Kind.GRADIENT, message, name)


def _has_ordinary_values(record: CallRecord) -> bool:
    """On other values a right kernel may overflow, and there is no reference to tell."""
    if any(spec.values != PLAIN.values for spec in record.sample.case.specs):
        return False
    results = [record.outputs.values[name] for name in record.outputs.upstream]
    given = [tensor for tensor in tensors(record.before).values() if tensor.dtype != FLOAT4]
    return all(tensor.isfinite().all() for tensor in (*given, *results))
