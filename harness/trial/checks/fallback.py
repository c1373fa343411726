"""A case that bypasses the kernel, so that it would pass without checking it."""

from collections.abc import Iterator

from kernelgauge.model.findings import Finding, Kind
from kernelgauge.trial.records import CallRecord

_NONE_AT_ALL = "it launches no Triton or CUDA kernel, so only PyTorch is checked"
_MESSAGE = (
    "no Triton or CUDA kernel was launched for this case, though it is not empty and others launch "
    "one. If that is meant, declare it with kg.known(reason, kind='fallback', when=...)."
)


def check(record: CallRecord) -> Iterator[Finding]:
    if record.step == 1 and not (record.is_empty or record.forward_launches):
        if record.op.must_launch:
            yield Finding(Kind.FALLBACK, _NONE_AT_ALL)
        elif record.expects_launch:
            yield Finding(Kind.FALLBACK, _MESSAGE)
