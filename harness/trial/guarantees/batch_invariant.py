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

BREACH: Final = "In a batch of another size or order"


def vary(op: Op, case: Case, index: int) -> Case:
    """Make the inputs contiguous, since the rows that are picked from them will be."""
    return with_contiguous_inputs(case)


def _batched(probe: Probe, batch: BatchInvariant) -> dict[str, torch.Tensor]:
    inputs = probe.sample.steps[0]
    for name in batch.inputs:
        if not any(is_under(path, name) for path in leaves(inputs)):
            raise DeclarationError(
                f"kg.batch_invariant names `{name}`, but the inputs are {', '.join(inputs)}"
            )
    found = {
        path: tensor
        for path, tensor in tensors(inputs).items()
        if any(is_under(path, name) for name in batch.inputs)
    }
    sizes = {_rows(tensor, batch.dim) for tensor in found.values()}
    if len(sizes) > 1 or -1 in sizes:
        raise DeclarationError(
            f"kg.batch_invariant: {', '.join(found)} must have one size along dim {batch.dim}"
        )
    return found


def _rows(tensor: torch.Tensor, dim: int) -> int:
    return tensor.shape[dim] if -tensor.dim() <= dim < tensor.dim() else -1


def _batch_sizes(probe: Probe, rows: int) -> list[int]:
    """The least, half, all and the most rows that the declaration allows."""
    op, params = probe.op, probe.case.params
    sizes = {
        name: spec
        for name, spec in op.params.items()
        if isinstance(spec, Size) and params[name] == rows
    }
    if len(sizes) != 1:
        return [] if sizes else sorted({1, max(rows // 2, 1), rows})
    [(name, size)] = sizes.items()
    half = rows // 2 // size.multiple_of * size.multiple_of
    counts = sorted({max(n, size.low, size.multiple_of) for n in (1, half, rows, size.high)})
    allowed = []
    for count in counts:
        changed = {**params, name: count}
        if holds(op.where, changed) and not required_rejection(op, changed):
            allowed.append(count)
    return allowed


def _compare(
    probe: Probe, batch: BatchInvariant, chosen: torch.Tensor
) -> tuple[Unjudged, dict[str, bool]]:
    """The run on the `chosen` rows, and whether each result that has rows kept their bits."""
    batched = _batched(probe, batch)
    rows = _rows(next(iter(batched.values())), batch.dim)

    def take(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().index_select(batch.dim, chosen.to(tensor.device))

    inputs = map_tensors(
        lambda path, tensor: take(tensor) if path in batched else tensor, probe.sample.steps[0]
    )
    run = replace(probe, sample=replace(probe.sample, steps=[inputs])).run()
    return run, {
        name: same_bits(take(whole), part)
        for name, whole in probe.plain.values.items()
        if (part := run.values.get(name)) is not None and whole.numel()
        if (_rows(whole, batch.dim), _rows(part, batch.dim)) == (rows, len(chosen))
    }


def test(probe: Probe) -> Trial | None:
    no_gradients = map_tensors(lambda _, tensor: tensor.detach(), probe.sample.steps)
    probe, tested = replace(probe, sample=replace(probe.sample, steps=no_gradients)), None
    # Tiles of another depth change the emulator's sums, and need not change the card's.
    as_the_card = replace(probe, platform=probe.platform.emulating(exact_dot=True))
    rng = np.random.default_rng(probe.case.seed)
    for batch in probe.op.batches:
        batched = _batched(probe, batch).values()
        rows = max((_rows(tensor, batch.dim) for tensor in batched), default=0)
        if not rows:
            continue
        for count in _batch_sizes(probe, rows):
            chosen = torch.from_numpy(np.resize(rng.permutation(rows), count))
            run, alike = _compare(probe, batch, chosen)
            if not all(alike.values()):
                run, alike = _compare(as_the_card, batch, chosen)
            if not run.has_ended:
                return run.trial
            for name in (name for name, same in alike.items() if not same):
                message = f"rows of {name} are not bitwise equal ({count} rows in place of {rows})"
                finding = Finding(Kind.GUARANTEE, message + _other_launch(probe.plain, run), name)
                return replace(run.trial, findings=(finding,))
            if alike and (count, rows) != (1, 1):
                tested = run.trial
    return tested


def _other_launch(whole: Unjudged, part: Unjudged) -> str:
    for first, second in zip(whole.trial.kernel.launches, part.trial.kernel.launches, strict=False):
        if first.kernel != second.kernel:
            return f". It launches {second.kernel} for that batch, and {first.kernel} otherwise"
        for name, value in first.constants.items():
            if (other := second.constants.get(name)) != value:
                return f". {first.kernel} has {name}={other} in that batch, and {value} otherwise"
    return ""
