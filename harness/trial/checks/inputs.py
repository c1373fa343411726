"""Changes to the inputs' memory, gaps included, outside `mutates` and `clobbers`."""

from collections.abc import Iterator

import torch

from kernelgauge.generate.build import written_inputs
from kernelgauge.generate.copies import raw_bytes, same_bits, tensors, view_like
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.tree import is_under
from kernelgauge.trial.records import CallRecord


def check(record: CallRecord) -> Iterator[Finding]:
    op, after, before = record.op, record.outputs.inputs, record.before
    old, new, written = tensors(before), tensors(after), written_inputs(op, after)
    roots = (*op.mutates, *op.clobbers)
    for path, was in old.items():
        now = new.get(path)
        declared = any(is_under(path, root) for root in roots)
        if was.layout != torch.strided or (declared and (now is None or op.steps > 1)):
            continue
        if now is None or (now.shape, now.stride()) != (was.shape, was.stride()):
            if not declared:
                yield Finding(Kind.INPUT_MODIFIED, f"input {path} was reshaped or removed", path)
            continue
        memory, original = raw_bytes(now), raw_bytes(was)
        if memory.shape != original.shape:  # given other memory, through `.data` or `set_`
            memory, original = now, was
        if same_bits(memory, original) or (declared and memory is now):
            continue
        repaired = memory.detach().clone()
        for writable in written.values():  # Undo the writes that the declaration allows.
            if memory is not now and writable.untyped_storage() is now.untyped_storage():
                view_like(repaired, writable).copy_(view_like(original, writable))
        if same_bits(repaired, original):
            continue
        if not same_bits(repaired if memory is now else view_like(repaired, was), was):
            hint = "If that is meant, name it in `mutates` or `clobbers`."
            yield Finding(Kind.INPUT_MODIFIED, f"input {path} was overwritten. {hint}", path)
        elif sum(other.untyped_storage() is was.untyped_storage() for other in old.values()) == 1:
            text = f"memory between or beside the elements of input {path} was overwritten"
            yield Finding(Kind.OUT_OF_BOUNDS, text, path)
