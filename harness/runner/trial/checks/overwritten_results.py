"""Results that changed after they were returned: in the backward pass, or in the next call."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelgauge.generate.build import written_inputs
from kernelgauge.generate.copies import (
    same_bits,
    tensors,
)
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.tree import is_under
from kernelgauge.runner.trial.records import CallRecord
from kernelgauge.runner.trial.sides import RESULT, Outputs


def check(record: CallRecord) -> Iterator[Finding]:
    outputs, earlier = record.outputs, record.earlier
    if outputs.upstream:
        yield from _changed(outputs, "backward", written_inputs(record.op, outputs.inputs))
    elif earlier and record.step == 1:
        yield from _changed(earlier, "the next call", earlier.inputs)


def _changed(outputs: Outputs, by: str, exempt: Mapping[str, Any]) -> Iterator[Finding]:
    """A result that is a view of `exempt` may change with it."""
    shared = {t.untyped_storage() for t in tensors(exempt).values() if t.layout == torch.strided}
    for name, live in tensors(outputs.live).items():
        if live.layout != torch.strided or live.untyped_storage() in shared:
            continue
        if is_under(name, RESULT) and not same_bits(live, outputs.values[name]):
            yield Finding(Kind.INPUT_MODIFIED, f"{name} was overwritten by {by}", name)
