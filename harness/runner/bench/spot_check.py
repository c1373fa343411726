"""A quick answer to "is it right?", for a benchmark to ask before it publishes a time."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Case
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.runner.trial.run import Platform, run_trial

_SMALL_CASES: Final = 8
_MOST_DRAWN: Final = 200


@dataclass(frozen=True)
class Spot:
    findings: list[Finding]  # without those that the declaration knows of
    unchecked: list[str]
    launched: bool  # a Triton kernel


def spot_check(
    op: Op,
    dtype: torch.dtype,
    device: torch.device | str,
    params: Mapping[str, Any] | None = None,
) -> Spot:
    """Judge plain inputs at `params`, or at a few sizes within the declared ranges."""
    stage = Platform(torch.device(device))
    with stage.host(op):
        scheduled = itertools.islice(Schedule(op, dtype, 0), _MOST_DRAWN)
        taken = (c for c in scheduled if not any(holds(r.when, c.params) for r in op.rejects))
        drawn = itertools.islice(taken, _SMALL_CASES)
        cases = [Case(params, dtype)] if params is not None else list(drawn)
        trials = [run_trial(op, build_sample(op, c, stage.device), stage, closest=1) for c in cases]
    findings = [
        finding
        for trial in trials
        for finding in trial.findings
        if not any(
            rule.covers(finding) and holds(rule.when, trial.sample.case.params) for rule in op.known
        )
    ]
    unchecked = list({trial.unchecked: 0 for trial in trials if trial.unchecked})
    return Spot(findings, unchecked, any(trial.launches for trial in trials))
