"""A quick answer to "is it right?", for a benchmark to ask before it publishes a time."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Final

import torch

from kernelgauge.bench.approval import Variant, variants_of
from kernelgauge.bench.plan import Cell
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import Case
from kernelgauge.model.findings import Finding
from kernelgauge.model.gpus import most_like
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.options import Known
from kernelgauge.trial.calls.card_sharing import taking_turns
from kernelgauge.trial.ledger import Ledger, label_of
from kernelgauge.trial.obligations import Claim, left_open
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import run_trial
from kernelgauge.trial.second_opinion import second_opinion
from kernelgauge.trial.triage import required_rejection, triage
from kernelgauge.trial.workloads.plan import Part
from kernelgauge.trial.workloads.ranges import require_ranges_fit
from kernelgauge.trial.workloads.values import WorkloadValues
from kernelgauge.workers.devices import arch_of

_FEWEST_CASES: Final = 8
_MOST_CASES: Final = 54  # more than the fewest run only while an obligation is open
_MOST_DRAWN: Final = 200


@dataclass
class SpotCheck:
    ledger: Ledger
    findings: list[Finding] = field(default_factory=list)  # those that no `kg.known` covers
    failing: Case | None = None  # the case that showed them
    known: dict[Known, Finding] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    returned: bool = False  # some case ran to its end
    trials: set[frozenset[Variant]] = field(default_factory=set)  # the launches of each case
    is_sliced: bool = False
    is_blunt: bool = False  # the workload ran, but its comparisons missed the planted errors

    @property
    def launched(self) -> bool:
        """Whether the op launched a Triton or a CUDA kernel."""
        return bool(self.ledger.engines)

    @property
    def reasons(self) -> list[str]:
        """The reasons why the op must not be timed."""
        return [*(finding.message for finding in self.findings), *self.unchecked]


class _BaselineValues(WorkloadValues):
    """A baseline may capture a graph or resize a storage, and so go without guard bands."""

    def _under_each_config(self, part: Part) -> Iterator[Trial]:
        for trial in super()._under_each_config(part):
            yield replace(trial, outputs=replace(trial.outputs, is_memory_checked=True))


def platform_of(op: Op, device: str) -> Platform:
    """On a machine with a GPU, the emulator models the supported card that is most like it."""
    gpu = most_like(arch_of(device)) if device == "cuda" else op.default_gpu
    return Platform(torch.device(device), gpu)


def on_small_cases(
    op: Op, ref: OpRef, dtype: torch.dtype, platform: Platform, cap_gib: float | None
) -> SpotCheck:
    """Judge a few cases within the declared ranges. On a GPU, the emulator judges each too."""
    ledger, beside, claim = Ledger(op), Ledger(op), Claim(dtype)

    def judge(case: Case) -> Trial:
        sample = build_sample(op, case, platform.device)
        return run_trial(op, sample, platform, caught=ledger.evidence.caught)

    def emulate(trial: Trial) -> Trial:
        caught = beside.evidence.caught
        return second_opinion(op, trial.sample, platform, trial.reference.elements, caught=caught)

    def trials() -> Iterator[Trial]:
        schedule = Schedule(op, dtype, 0)
        scheduled = itertools.islice(schedule, _MOST_DRAWN)
        accepted = (case for case in scheduled if not required_rejection(op, case.params))
        for count, case in enumerate(itertools.islice(accepted, _MOST_CASES), 1):
            trial = taking_turns(platform.device, case, functools.partial(judge, case))
            ledger.add_case(trial)
            schedule.learn((), 0, trial.reference.products)  # A deep reference needs scaled values.
            yield trial
            if platform.is_hardware and trial.kernel.called:
                second = taking_turns(platform.device, case, functools.partial(emulate, trial))
                beside.add_case(second)
                yield second
            if count >= _FEWEST_CASES and (ledger.gaps or not left_open(claim, ledger, beside)):
                return

    with platform.host(op):
        require_ranges_fit(op, ref, dtype, platform, cap_gib)
        return _settled(claim, ledger, trials(), beside)


def at_workload(
    op: Op, ledger: Ledger, cell: Cell, platform: Platform, cap_gib: float | None
) -> SpotCheck:
    """Judge the ledger's op, which is `op` or one of its baselines, at a workload of `op`."""
    case = cell.case(op)
    judge = WorkloadValues if ledger.op.kernel is op.kernel else _BaselineValues
    values = judge(ledger, cell.ref, case, platform, cap_gib, planned_as=op)
    # A finding leaves the trials unfinished, and they may hold the card's lock.
    with platform.host(op), contextlib.closing(trial for trial in values.trials()) as trials:
        spot = _settled(Claim(case.dtype, cases=False, workloads=[case]), ledger, trials)
    spot.is_sliced = values.sliced is not None
    spot.is_blunt = label_of(case) in ledger.blunt_workloads and not ledger.gaps
    return spot


def _settled(
    claim: Claim, ledger: Ledger, trials: Iterable[Trial], beside: Ledger | None = None
) -> SpotCheck:
    spot = SpotCheck(ledger)
    for trial in trials:
        verdict = triage(ledger.op, trial)
        spot.known |= verdict.known
        spot.returned |= trial.kernel.called and trial.kernel.error is None
        if verdict.new:
            spot.findings, spot.failing = list(verdict.new), trial.sample.case
            return spot
        spot.trials.add(variants_of(launch for launch in trial.kernel.launches if not launch.trial))
    spot.unchecked = left_open(claim, ledger, beside)
    return spot
