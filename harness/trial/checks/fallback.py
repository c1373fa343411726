"""A case that bypasses the Triton kernel, so that it would pass without checking it."""

from collections.abc import Iterator

from kernelgauge.model.findings import Finding, Kind
from kernelgauge.trial.records import CallRecord

_MESSAGE = (
    "no Triton kernel was launched for this case, though it is not empty and other cases launch "
    "one. If that is meant, declare it with kg.known(reason, kind='fallback', when=...)."
)


def check(record: CallRecord) -> Iterator[Finding]:
    if record.step == 1 and not (record.is_empty or record.forward_launches):
        if record.op.must_launch:
            yield Finding(Kind.FALLBACK, "it launches no Triton kernel, so only PyTorch is checked")
        elif record.expects_launch:
            yield Finding(Kind.FALLBACK, _MESSAGE)
