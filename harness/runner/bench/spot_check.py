"""A quick answer to "is it right?", for a benchmark to ask before it publishes a time."""

import functools
import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Case
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op, dtype_name
from kernelgauge.model.options import Known
from kernelgauge.runner.trial.evidence import Evidence
from kernelgauge.runner.trial.full_size import NotJudged, full_size_trial
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.run import run_trial
from kernelgauge.runner.trial.triage import required_rejection, triage

_SMALL_CASES: Final = 8
_MOST_DRAWN: Final = 200


@dataclass(frozen=True)
class SpotCheck:
    findings: list[Finding]  # the new ones
    known: dict[Known, Finding]
    unchecked: list[str]
    launched: bool  # a Triton kernel
    returned: bool  # some case ran to its end


def spot_check(
    op: Op,
    dtype: torch.dtype,
    device: torch.device | str,
    params: Mapping[str, Any] | None = None,
) -> SpotCheck:
    """Judge plain inputs at `params`, or a few cases within the declared ranges."""
    platform = Platform(torch.device(device), op.default_gpu)
    trials: list[Trial] = []
    with platform.host(op):
        scheduled = itertools.islice(Schedule(op, dtype, 0), _MOST_DRAWN)
        accepted = (case for case in scheduled if not required_rejection(op, case.params))
        drawn = itertools.islice(accepted, _SMALL_CASES)
        for case in drawn if params is None else [Case(params, dtype)]:
            trials.append(run_trial(op, build_sample(op, case, platform.device), platform))
            if triage(op, trials[-1]).new:
                break
    spot = _summary(op, trials)
    if params is None and not (spot.findings or spot.known or spot.unchecked):
        evidence = functools.reduce(operator.or_, (trial.evidence for trial in trials), Evidence())
        spot.unchecked.extend(filter(None, [evidence.gap(op, dtype_name(dtype))]))
    return spot


def at_full_size(op: Op, case: Case, device: str, cap_gib: float | None) -> SpotCheck | NotJudged:
    platform = Platform(torch.device(device), op.default_gpu)
    with platform.host(op):
        trial = full_size_trial(op, case, platform, cap_gib, launches=False)
    return trial if isinstance(trial, NotJudged) else _summary(op, [trial])


def _summary(op: Op, trials: list[Trial]) -> SpotCheck:
    verdicts = [triage(op, trial) for trial in trials]
    return SpotCheck(
        [finding for verdict in verdicts for finding in verdict.new],
        {rule: one for verdict in verdicts for rule, one in verdict.known.items()},
        list({trial.unchecked: 0 for trial in trials if trial.unchecked}),
        launched=any(trial.launches for trial in trials),
        returned=any(trial.called and not trial.error for trial in trials),
    )
