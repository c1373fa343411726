"""Findings about what a call did besides giving values: its form, and what it overwrote."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.generate.build import written_inputs
from kernelgauge.generate.copies import private_copy, raw_bytes, tensors, view_like
from kernelgauge.judge.explain import locate
from kernelgauge.model.errors import DeclarationError, KernelFault, Unsupported, describe
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.model.options import UPSTREAM
from kernelgauge.model.tree import is_under
from kernelgauge.runner.trial.sides import RESULT, Outputs, carry

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    bits = _BITS.get(first.dtype.itemsize)
    first, second = first.detach().resolve_conj(), second.detach().resolve_conj()
    return bits is None or torch.equal(first.view(bits), second.view(bits))


def _what(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def comparable_names(op: Op, actual: Outputs, expected: Outputs) -> list[str]:
    """The reference's outputs. An in-place op may return None on either side."""
    state = {id(leaf) for name, leaf in expected.live.items() if not is_under(name, RESULT)}
    if op.mutates and actual.result is None:
        return [
            name
            for name, leaf in expected.live.items()
            if not (is_under(name, RESULT) and id(leaf) in state)
        ]
    return list(expected.live)


def form(op: Op, actual: Outputs, expected: Outputs) -> Iterator[Finding]:
    """Results that are missing or extra, or differ in shape, dtype or device."""
    names = [
        name for name in comparable_names(op, actual, expected) if name not in expected.gradients
    ]
    ours = [name for name in actual.live if name not in actual.gradients]
    if op.mutates and expected.result is None:
        ours = [name for name in ours if not is_under(name, RESULT)]
    if set(names) != set(ours):
        gave, wanted = ", ".join(ours) or "None", ", ".join(names) or "None"
        yield Finding(Kind.SHAPE, f"the kernel gives {gave}; the reference gives {wanted}", RESULT)
        return
    for name in names:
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


def unwritten(outputs: Outputs, expected: Outputs | None, blocks: set[int]) -> Iterator[Finding]:
    """Elements that nobody wrote, but for those that the reference leaves so too."""
    for name, values in tensors(outputs.values).items():
        mask, theirs = bridge.unwritten(values), expected and expected.values.get(name)
        if mask is not None and isinstance(theirs, torch.Tensor) and theirs.shape == mask.shape:
            also = bridge.unwritten(theirs)
            mask = mask if also is None else mask & ~also
        if mask is not None and mask.any():
            yield Finding(
                Kind.UNINITIALIZED,
                f"{name}: {int(mask.sum()):,} of {mask.numel():,} elements were never written, "
                f"{locate(mask, blocks)}",
                name,
            )


def modified_inputs(
    op: Op, after: Mapping[str, Any], before: Mapping[str, Any]
) -> Iterator[Finding]:
    """Changes to memory outside the `mutates` and `clobbers` inputs, gaps included."""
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
        for one in written.values():
            if memory is not now and one.untyped_storage() is now.untyped_storage():
                view_like(repaired, one).copy_(view_like(original, one))
        if same_bits(repaired, original):
            continue
        if not same_bits(repaired if memory is now else view_like(repaired, was), was):
            hint = "If that is meant, name it in `mutates` or `clobbers`."
            yield Finding(Kind.INPUT_MODIFIED, f"input {path} was overwritten. {hint}", path)
        elif sum(one.untyped_storage() is was.untyped_storage() for one in old.values()) == 1:
            text = f"memory between or beside the elements of input {path} was overwritten"
            yield Finding(Kind.OUT_OF_BOUNDS, text, path)


def modified_upstream(
    op: Op, outputs: Outputs, given: Mapping[str, torch.Tensor]
) -> Iterator[Finding]:
    if UPSTREAM in op.clobbers:
        return
    for name, grad in outputs.upstream.items():
        if not same_bits(raw_bytes(grad), raw_bytes(given[name])):
            yield Finding(
                Kind.INPUT_MODIFIED,
                f"backward overwrote the upstream gradient of {name}, which the rest of the graph "
                "may still need. If that is meant, add kg.UPSTREAM to `clobbers`.",
                name,
            )


def modified_results(outputs: Outputs, by: str, exempt: Mapping[str, Any]) -> Iterator[Finding]:
    """Results that changed after they were returned, unless they are views of `exempt`."""
    shared = {t.untyped_storage() for t in tensors(exempt).values() if t.layout == torch.strided}
    for name, live in tensors(outputs.live).items():
        if live.layout != torch.strided or live.untyped_storage() in shared:
            continue
        if is_under(name, RESULT) and not same_bits(live, outputs.values[name]):
            yield Finding(Kind.INPUT_MODIFIED, f"{name} was overwritten by {by}", name)


def broken_properties(
    op: Op, result: Any, after: Mapping[str, Any], before: Mapping[str, Any]
) -> Iterator[Finding]:
    """Properties see the inputs as they were passed, but the `mutates` ones as they are now."""
    for check in op.properties:
        name = getattr(check, "__name__", "property")
        inputs = private_copy(dict(before))
        try:
            with torch.no_grad():
                verdict = check(carry(op, inputs, after), result)
        except (KernelFault, Unsupported):
            raise
        except (NameError, TypeError, AttributeError, KeyError, ImportError) as error:
            raise DeclarationError(f"property {name} raised {describe(error)}") from error
        except Exception as error:
            yield Finding(Kind.PROPERTY, f"property {name} failed: {describe(error)}", name)
        else:
            if verdict is not None and not bool(torch.as_tensor(verdict).all()):
                yield Finding(Kind.PROPERTY, f"property {name} is false", name)
