"""Elements of a result that were never written, unless the reference leaves them unwritten too."""

from collections.abc import Iterator

from kernelgauge.judge.diagnosis import explain
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.trial.records import CallRecord, block_sizes


def check(record: CallRecord) -> Iterator[Finding]:
    for name, mask in record.unwritten.items():
        where = explain.locate(mask, block_sizes(record.launches))
        count = f"{int(mask.sum()):,} of {mask.numel():,}"
        yield Finding(
            Kind.UNINITIALIZED, f"{name}: {count} elements were never written, {where}", name
        )
