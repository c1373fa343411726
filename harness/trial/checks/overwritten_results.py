"""Outputs that changed after they were returned: in the backward pass, or in the next call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kernelgauge.generate.build import written_inputs
from kernelgauge.generate.copies import (
    same_bits,
    tensors,
)
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.tree import RESULT, is_under
from kernelgauge.trial.records import CallRecord


def check(record: CallRecord) -> Iterator[Finding]:
    outputs, earlier = record.outputs, record.earlier
    if outputs.upstream:
        results = [name for name in outputs.live if is_under(name, RESULT)]
        yield from _changed(outputs, results, "backward", written_inputs(record.op, outputs.inputs))
    if earlier and record.step == 1:
        yield from _changed(earlier, list(earlier.live), "the next call", earlier.inputs)


def _changed(
    outputs: Outputs, names: Sequence[str], by: str, exempt: Mapping[str, Any]
) -> Iterator[Finding]:
    """An output that is a view of `exempt` may change with it."""
    shared = {t.untyped_storage() for t in tensors(exempt).values() if t.layout == torch.strided}
    for name, live in tensors({name: outputs.live[name] for name in names}).items():
        if live.layout != torch.strided or live.untyped_storage() in shared:
            continue
        if not same_bits(live, outputs.values[name]):
            yield Finding(Kind.INPUT_MODIFIED, f"{name} was overwritten by {by}", name)
