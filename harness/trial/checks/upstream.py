"""An upstream gradient that the backward pass overwrote."""

from collections.abc import Iterator

from kernelgauge.generate.copies import raw_bytes, same_bits
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.options import UPSTREAM
from kernelgauge.trial.records import CallRecord


def check(record: CallRecord) -> Iterator[Finding]:
    if UPSTREAM in record.op.clobbers:
        return
    for name, grad in record.outputs.upstream.items():
        if not same_bits(raw_bytes(grad), raw_bytes(record.sample.upstream[record.step, name])):
            yield Finding(
                Kind.INPUT_MODIFIED,
                f"backward overwrote the upstream gradient of {name}, which the rest of the graph "
                "may still need. If that is meant, add kg.UPSTREAM to `clobbers`.",
                name,
            )
