"""A quick answer to "is it right?", for a benchmark to ask before it publishes a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Final

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Case
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.options import Known
from kernelgauge.runner.trial.ledger import Ledger
from kernelgauge.runner.trial.obligations import Claim, left_open
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.ranges import require_ranges_fit
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.run import run_trial
from kernelgauge.runner.trial.triage import required_rejection, triage
from kernelgauge.runner.trial.workload_values import WorkloadValues

_FEWEST_CASES: Final = 8
_MOST_CASES: Final = 54  # more than the fewest run only while an obligation is open
_MOST_DRAWN: Final = 200


@dataclass
class SpotCheck:
    ledger: Ledger
    findings: list[Finding] = field(default_factory=list)  # the new ones
    known: dict[Known, Finding] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    returned: bool = False  # some case ran to its end

    @property
    def launched(self) -> bool:
        """Whether it launched a Triton kernel."""
        return bool(self.ledger.engines)

    @property
    def reasons(self) -> list[str]:
        """Why it may not be timed."""
        return [*(finding.message for finding in self.findings), *self.unchecked]


def on_small_cases(
    op: Op, ref: OpRef, dtype: torch.dtype, device: str, cap_gib: float | None
) -> SpotCheck:
    """Judge a few cases within the declared ranges."""
    platform = Platform(torch.device(device), op.default_gpu)
    ledger, claim = Ledger(op), Claim(dtype)

    def trials() -> Iterator[Trial]:
        scheduled = itertools.islice(Schedule(op, dtype, 0), _MOST_DRAWN)
        accepted = (case for case in scheduled if not required_rejection(op, case.params))
        for count, case in enumerate(itertools.islice(accepted, _MOST_CASES), 1):
            sample = build_sample(op, case, platform.device)
            trial = run_trial(op, sample, platform, caught=ledger.evidence.caught)
            ledger.add_case(trial)
            yield trial
            if count >= _FEWEST_CASES and (ledger.gaps or not left_open(claim, ledger)):
                return

    with platform.host(op):
        require_ranges_fit(op, ref, dtype, platform, cap_gib)
        return _settled(claim, ledger, trials())


def at_workload(
    small: SpotCheck,
    ref: OpRef,
    case: Case,
    device: str,
    cap_gib: float | None,
    rival: Op | None = None,
) -> SpotCheck:
    """Judge the op of the `small` cases at a workload, or else a `rival` in its place."""
    op = small.ledger.op
    platform = Platform(torch.device(device), op.default_gpu)
    ledger = replace(small.ledger, workloads={}, engines=set(small.ledger.engines))
    if rival is not None:
        ledger = Ledger(rival, products=ledger.products)
    values = WorkloadValues(ledger, ref, case, platform, cap_gib, planned_as=op)
    with platform.host(op):
        return _settled(Claim(case.dtype, cases=False, workloads=[case]), ledger, values.trials())


def _settled(claim: Claim, ledger: Ledger, trials: Iterable[Trial]) -> SpotCheck:
    spot = SpotCheck(ledger)
    for trial in trials:
        verdict = triage(ledger.op, trial)
        spot.known |= verdict.known
        spot.returned |= trial.called and trial.error is None
        if verdict.new:
            spot.findings += verdict.new
            return spot
    spot.unchecked = left_open(claim, ledger)
    return spot
