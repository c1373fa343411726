"""A row's bits do not depend on the other rows of the batch."""

from dataclasses import replace
from typing import Final

import numpy as np
import torch

from kernelgauge.generate.copies import map_tensors, same_bits, tensors
from kernelgauge.model.case import Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import BatchInvariant
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.model.tree import is_under, leaves
from kernelgauge.trial.guarantees.probe import Probe, Unjudged, with_contiguous_inputs
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import required_rejection

BREACH: Final = "Taken into another batch"


def vary(op: Op, case: Case, index: int) -> Case:
    """Contiguous inputs, as the chosen rows will be."""
    return with_contiguous_inputs(case)


def _batched(probe: Probe, batch: BatchInvariant) -> dict[str, torch.Tensor]:
    inputs = probe.sample.steps[0]
    for name in batch.inputs:
        if not any(is_under(path, name) for path in leaves(inputs)):
            raise DeclarationError(
                f"kg.batch_invariant names `{name}`, but the inputs are {', '.join(inputs)}"
            )
    found = {
        path: one
        for path, one in tensors(inputs).items()
        if any(is_under(path, name) for name in batch.inputs)
    }
    sizes = {_rows(one, batch.dim) for one in found.values()}
    if len(sizes) > 1 or -1 in sizes:
        raise DeclarationError(
            f"kg.batch_invariant: {', '.join(found)} must have one size along dim {batch.dim}"
        )
    return found


def _rows(tensor: torch.Tensor, dim: int) -> int:
    return tensor.shape[dim] if -tensor.dim() <= dim < tensor.dim() else -1


def _counts(probe: Probe, rows: int) -> list[int]:
    """The least, half, all and the most rows that the declaration allows."""
    op, params = probe.op, probe.case.params
    sizes = {
        name: one
        for name, one in op.params.items()
        if isinstance(one, Size) and params[name] == rows
    }
    if len(sizes) != 1:
        return [] if sizes else sorted({1, max(rows // 2, 1), rows})
    [(name, size)] = sizes.items()
    half = rows // 2 // size.multiple_of * size.multiple_of
    counts = sorted({max(n, size.low, size.multiple_of) for n in (1, half, rows, size.high)})
    changed = ((n, {**params, name: n}) for n in counts)
    return [n for n, one in changed if holds(op.where, one) and not required_rejection(op, one)]


def _compare(
    probe: Probe, batch: BatchInvariant, chosen: torch.Tensor
) -> tuple[Unjudged, dict[str, bool]]:
    """The run on the `chosen` rows, and whether each result that has rows kept their bits."""
    batched = _batched(probe, batch)
    rows = _rows(next(iter(batched.values())), batch.dim)

    def take(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().index_select(batch.dim, chosen.to(tensor.device))

    inputs = map_tensors(
        lambda path, one: take(one) if path in batched else one, probe.sample.steps[0]
    )
    run = replace(probe, sample=replace(probe.sample, steps=[inputs])).run()
    return run, {
        name: same_bits(take(whole), part)
        for name, whole in probe.plain.values.items()
        if (part := run.values.get(name)) is not None and whole.numel()
        if (_rows(whole, batch.dim), _rows(part, batch.dim)) == (rows, len(chosen))
    }


def test(probe: Probe) -> Trial | None:
    no_gradients = map_tensors(lambda _, one: one.detach(), probe.sample.steps)
    probe, tested = replace(probe, sample=replace(probe.sample, steps=no_gradients)), None
    # Tiles of another depth change the emulator's sums, and need not change the card's.
    as_the_card = replace(probe, platform=probe.platform.emulating(exact_dot=True))
    rng = np.random.default_rng(probe.case.seed)
    for batch in probe.op.batches:
        rows = max((_rows(one, batch.dim) for one in _batched(probe, batch).values()), default=0)
        for count in _counts(probe, rows) if rows else ():
            chosen = torch.from_numpy(np.resize(rng.permutation(rows), count))
            run, alike = _compare(probe, batch, chosen)
            if not all(alike.values()):
                run, alike = _compare(as_the_card, batch, chosen)
            if not run.has_ended:
                return run.trial
            for name in (name for name, same in alike.items() if not same):
                message = f"of size {count} and not {rows}, rows of {name} get other bits"
                finding = Finding(Kind.GUARANTEE, message + _other_launch(probe.plain, run), name)
                return replace(run.trial, findings=(finding,))
            tested = run.trial if alike and (count, rows) != (1, 1) else tested
    return tested


def _other_launch(whole: Unjudged, part: Unjudged) -> str:
    for first, second in zip(whole.trial.kernel.launches, part.trial.kernel.launches, strict=False):
        if first.kernel != second.kernel:
            return f". It launches {second.kernel} there, and {first.kernel} here"
        for name, value in first.constants.items():
            if (other := second.constants.get(name)) != value:
                return f". {first.kernel} has {name}={other} there, and {value} here"
    return ""
