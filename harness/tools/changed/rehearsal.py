"""Run a few cases of an op, unjudged, to see what it does."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Final

import numpy as np
import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import tensors
from kernelgauge.generate.schedule import Schedule
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import describe, leaves_unchecked
from kernelgauge.model.gpus import has_another_maker
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.tools.changed.fingerprint import InDoubt
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform

_MOST_SMALL_CASES: Final = 8


def _cases(op: Op) -> Iterator[Case]:
    """Small cases that go through the dtypes and the params' choices together, and the largest."""
    small, _, largest = itertools.islice(Schedule(op, op.dtypes[0], seed=0), 3)
    choices = {name: spec for name, spec in op.params.items() if isinstance(spec, tuple)}
    count = max(map(len, [op.dtypes, *choices.values()]))
    for index in range(min(count, _MOST_SMALL_CASES)):
        params = dict(small.params)
        for name, spec in choices.items():
            chosen = params | {name: spec[index % len(spec)]}
            if holds(op.where, chosen):
                params = chosen
        yield replace(small, params=params, dtype=op.dtypes[index % len(op.dtypes)])
    if largest.params != small.params:
        yield largest


def _values(steps: list[Outputs], platform: Platform) -> list[Any]:
    """On a GPU, atomics give other bits in each run, so only the results' forms count there."""
    results = [tensors(outputs.values) for outputs in steps]
    if platform.is_hardware:
        return [{name: str(value.shape) for name, value in step.items()} for step in results]
    return results


def _of_reference(op: Op, sample: Sample, platform: Platform) -> list[Any]:
    if op.reference is None:
        return []
    with platform.host(op):
        side = Side(op, op.reference, sample, platform.device, draws_upstream=True)
        return _values(side.run(), platform)


def _of_kernel(op: Op, sample: Sample, platform: Platform) -> list[Any]:
    steps, launches = fresh_run(op, sample, platform, draws_upstream=True)
    shapes = [(launch.kernel, launch.grid, launch.constants, launch.configs) for launch in launches]
    return [_values(steps, platform), shapes]


def _outcome(run: Callable[..., Any], op: Op, sample: Sample, platform: Platform) -> Any:
    """A fault is an outcome too, since an op that had it before the change is unchanged."""
    try:
        return run(op, sample, platform)
    except Exception as error:
        if leaves_unchecked(error):
            raise
        return type(error).__name__


def rehearse(op: Op, device: str, gpu: str) -> Iterator[tuple[Any, int]]:
    """For each case: what both sides give, forward and backward, and the kernel's launches."""
    if op.devices is not None and device not in op.devices:
        raise InDoubt(f"it cannot be tried on {device}")
    if has_another_maker(op.gpus, than=gpu):
        raise InDoubt(f"it is for a card of another maker than the {gpu}, on which it was compared")
    platform = Platform(
        torch.device(device), op.default_gpu if op.gpus and gpu not in op.gpus else gpu
    )
    for case in _cases(op):
        random.seed(case.seed)
        np.random.seed(case.seed)
        try:
            with platform.host(op):
                sample = build_sample(op, case, platform.device)
            # A GPU's backward threads cannot be traced.
            with torch.autograd.set_multithreading_enabled(False):
                sides = (_of_reference, _of_kernel)
                outcomes = [_outcome(run, op, sample, platform) for run in sides]
            yield outcomes, 0 if isinstance(outcomes[1], str) else len(outcomes[1][1])
        except Exception as error:
            raise InDoubt(f"a case could not be tried: {describe(error)}") from error
