"""Work out from the command line which functions are to be watched."""

from collections.abc import Sequence
from typing import Any

from kernelgauge.model.errors import UsageError
from kernelgauge.trace.adapters import adapter_of
from kernelgauge.trace.plan import TracedOp
from kernelgauge.workers import pool
from kernelgauge.workers.command.functions import Named, is_apply
from kernelgauge.workers.isolation import Lost


def of_pairs(kernels: Sequence[str], references: Sequence[str]) -> list[TracedOp]:
    """An op is named as its function is, with the module only where two would be alike."""
    if len(kernels) != len(references):
        raise UsageError("give one --reference for each --kernel")
    named = [Named.parse(text, "--kernel") for text in kernels]
    names = [kernel.name.removesuffix(".apply") for kernel in named]
    return [
        TracedOp(
            name if names.count(name) == 1 else str(kernel),
            kernel,
            Named.parse(reference, "--reference"),
        )
        for name, kernel, reference in zip(names, named, references, strict=True)
    ]


def _name_of(kernel: Any) -> Named | None:
    from kernelgauge.repro.calls.names import assigned_name, own_name

    owner, last = (kernel.__self__, ["apply"]) if is_apply(kernel) else (kernel, [])
    if hasattr(owner, "named_parameters") or not (found := own_name(owner) or assigned_name(owner)):
        return None
    return Named(found.module.__name__, ".".join([*found.path, *last]))


def _find(targets: Sequence[str], _: pool.Emit) -> tuple[list[TracedOp], list[str]]:
    from kernelgauge.workers.modules import load
    from kernelgauge.workers.targets import discover

    ops, unnamed = [], []
    for ref in discover(targets):
        adapter = adapter_of(op := load(ref))
        if named := _name_of(adapter.callee if adapter else op.kernel):
            ops.append(TracedOp(ref.label, named, declaration=ref, is_adapted=bool(adapter)))
        else:
            unnamed.append(ref.label)
    return ops, unnamed


def of_targets(targets: Sequence[str]) -> tuple[list[TracedOp], list[str]]:
    """The ops, and the names of those whose kernel is no function that a program could call."""
    if isinstance(found := pool.run_one(_find, targets), Lost):
        raise UsageError(found.message)
    return found


def require_distinct(ops: Sequence[TracedOp]) -> None:
    for at, op in enumerate(ops):
        for other in ops[:at]:
            if op.kernel == other.kernel:
                raise UsageError(
                    f"{other.name} and {op.name} both judge {op.kernel}: name only one"
                )
            if op.name == other.name:
                raise UsageError(f"two ops are named {op.name}: name only one")
