"""Results, mutated inputs and gradients whose values lie outside the allowance."""

from collections.abc import Iterator

from kernelgauge.judge.diagnosis import explain
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.trial.records import CallRecord, block_sizes


def check(record: CallRecord) -> Iterator[Finding]:
    for name, comparison in record.comparisons.items():
        if comparison.margin <= 1:
            continue
        message = explain.summary(comparison, block_sizes(record.launches))
        if name in record.outputs.missing:
            message = (
                f"{name} is missing: no gradient reached this input, but the reference has one."
            )
        message = f"{message} {comparison.diagnosis}".strip()
        is_gradient = name in record.outputs.gradients
        yield Finding(
            Kind.GRADIENT if is_gradient else Kind.MISMATCH,
            message,
            name,
            comparison.source,
            cause=comparison.cause,
            approximates=comparison.approximates,
        )
