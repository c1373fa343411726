"""Results that are missing or extra, or differ from the reference's in shape, dtype or device."""

from collections.abc import Iterator

import torch

from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import dtype_name
from kernelgauge.model.tree import RESULT, is_under
from kernelgauge.trial.calls.returned import PLAIN_VALUES
from kernelgauge.trial.records import CallRecord


def check(record: CallRecord) -> Iterator[Finding]:
    if record.oracle is None or record.reference is None:
        return
    # Rounding may change a shape that depends on values, and then either one is right.
    misfits = list(_misfits(record, record.oracle))
    if misfits and any(_misfits(record, record.reference)):
        yield from misfits


def _what(side: Outputs, name: str) -> str:
    if name in side.arrays:
        return "a NumPy array"
    return "a tensor" if isinstance(side.live[name], torch.Tensor) else repr(side.live[name])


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
        are_tensors = {isinstance(got, torch.Tensor), isinstance(want, torch.Tensor)}
        if len(are_tensors) > 1 or (name in actual.arrays) != (name in expected.arrays):
            text = f"{name} is {_what(actual, name)}; the reference's is {_what(expected, name)}"
            yield Finding(Kind.SHAPE, text, name)
            continue
        if not isinstance(want, torch.Tensor):
            if isinstance(want, PLAIN_VALUES) and got != want:
                yield Finding(Kind.MISMATCH, f"{name} is {got!r}, not {want!r}", name)
            continue
        for kind, mine, theirs in (
            (Kind.SHAPE, list(got.shape), list(want.shape)),
            (Kind.DTYPE, dtype_name(got.dtype), dtype_name(want.dtype)),
            (Kind.DEVICE, got.device, want.device),
        ):
            if mine != theirs:
                yield Finding(kind, f"{name} has {kind} {mine}; the reference's has {theirs}", name)
