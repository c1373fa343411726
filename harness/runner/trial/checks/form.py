"""Results that are missing or extra, or differ from the reference's in shape, dtype or device."""

from collections.abc import Iterator
from typing import Any

import torch

from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import dtype_name
from kernelgauge.model.tree import is_under
from kernelgauge.runner.trial.records import CallRecord
from kernelgauge.runner.trial.sides import RESULT, Outputs


def check(record: CallRecord) -> Iterator[Finding]:
    if record.oracle is None or record.reference is None:
        return
    # Rounding may change a shape that depends on values, and then either one is right.
    misfits = list(_misfits(record, record.oracle))
    if misfits and any(_misfits(record, record.reference)):
        yield from misfits


def _what(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def _misfits(record: CallRecord, expected: Outputs) -> Iterator[Finding]:
    op, actual = record.op, record.outputs
    names = [name for name in record.expected_names(expected) if name not in expected.gradients]
    ours = [name for name in actual.live if name not in actual.gradients]
    if op.mutates and expected.result is None:
        ours = [name for name in ours if not is_under(name, RESULT)]
    if set(names) != set(ours):
        gave, wanted = ", ".join(ours) or "None", ", ".join(names) or "None"
        yield Finding(Kind.SHAPE, f"the kernel gives {gave}; the reference gives {wanted}", RESULT)
    for name in filter(ours.__contains__, names):
        got, want = actual.live[name], expected.live[name]
        if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
            if isinstance(got, torch.Tensor) or isinstance(want, torch.Tensor):
                text = f"{name} is {_what(got)}; the reference's is {_what(want)}"
                yield Finding(Kind.SHAPE, text, name)
            elif isinstance(want, str | bytes | None | torch.dtype) and got != want:
                yield Finding(Kind.MISMATCH, f"{name} is {got!r}, not {want!r}", name)
            continue
        for kind, mine, theirs in (
            (Kind.SHAPE, list(got.shape), list(want.shape)),
            (Kind.DTYPE, dtype_name(got.dtype), dtype_name(want.dtype)),
            (Kind.DEVICE, got.device, want.device),
        ):
            if mine != theirs:
                yield Finding(kind, f"{name} has {kind} {mine}; the reference's has {theirs}", name)
