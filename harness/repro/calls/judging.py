"""Judge a real call as a declared op's case is judged."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.bridge import launch_mode
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.evidence import Planted
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.findings import Finding
from kernelgauge.model.gpus import most_like, name_of
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.model.options import Known
from kernelgauge.model.status import Failure, Status
from kernelgauge.repro.calls.arguments import copied
from kernelgauge.repro.calls.real_call import CallForm, RealCall, ambient_autocast
from kernelgauge.trial.approximation import with_advice
from kernelgauge.trial.calls.bands import all_with
from kernelgauge.trial.calls.kernel_run import KernelRun
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.guarantees import case_for, run_sample
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.obligations import Claim, left_open
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import key_of, run_trial, without_calling
from kernelgauge.trial.second_opinion import second_opinion
from kernelgauge.trial.triage import triage
from kernelgauge.workers.devices import arch_of


@dataclass(frozen=True)
class CallVerdict:
    platform: Platform
    trial: Trial  # the one that failed, or else the first
    failure: Failure | None = None
    known: Mapping[Known, Finding] = field(default_factory=dict)
    unchecked: tuple[str, ...] = ()  # a sentence for each open obligation
    has_gaps: bool = False  # Some trial could not be run.
    other_inputs_may_pass: bool = False  # Only these inputs keep it from earning a pass.

    @property
    def status(self) -> Status:
        return Status.of(failed=self.failure, unchecked=self.unchecked, known=self.known)


def platform_for(call: RealCall) -> Platform:
    """The card that holds the inputs, or else the GPU of a surrounding `kg.emulate`."""
    declared = call.declared
    card = next((each.device for each in tensors(call.inputs).values() if each.is_cuda), None)
    gpu = most_like(arch_of("cuda")) if card else declared.default_gpu
    if not card and launch_mode.cuda_is_faked():
        name = name_of(launch_mode.current().gpu)
        if name in declared.gpus or not declared.gpus:
            gpu = name
    return Platform(card or torch.device("cpu"), gpu).emulating(host_apart=False)


def sample_of(call: RealCall, case: Case, device: torch.device) -> Sample:
    sample = build_sample(call.op, case, device)
    for name, gradient in call.upstream.items():
        sample.upstream[1, name] = copied(gradient).requires_grad_(False)
    return sample


@contextlib.contextmanager
def hosting(call: RealCall, platform: Platform) -> Iterator[None]:
    """The setting in which to run the call, clear of the caller's autocast and inference mode."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if ambient_autocast():
            stack.enter_context(torch.autocast(platform.device.type, enabled=False))
        stack.enter_context(platform.host(call.op))
        yield


def judge_call(
    call: RealCall,
    platform: Platform | None = None,
    *,
    every_config: bool = True,
    second_engine: bool = True,
    does_work: bool = False,
    output: str | None = None,
    calling: Callable[..., Any] | None = None,
) -> CallVerdict:
    """Judge in this process. Raises DeclarationError if the reference does not run.

    - With `every_config`, each autotune config gets a trial. Without, `platform` picks one.
    - With `second_engine`, the emulator repeats each trial that a GPU has passed.
    - With `does_work`, a pass also needs inputs on which a kernel that gives zeros would fail.
    - With `output`, a pass need show only of that one that a planted error is rejected.
    - `calling` takes the kernel's place in the first trial, as for `run_trial`.
    """
    platform = platform or platform_for(call)

    def trials_of(op: Op) -> _CallTrials:
        changed = replace(call, declared=replace(call.declared, tolerance=op.tolerance))
        return _CallTrials(changed, platform, every_config, second_engine, calling)

    trials, first = trials_of(call.op), None
    known: dict[Known, Finding] = {}
    with hosting(call, platform):
        for trial in trials:
            first, verdict = first or trial, triage(call.op, trial)
            known = {**verdict.known, **known}
            if verdict.new:
                [failure] = with_advice(call.op, [failure_of(trial, verdict.new[0])], trials_of)
                failure = replace(failure, circumstances=(*call.context, *failure.circumstances))
                return CallVerdict(platform, trial, failure, known)
    assert first is not None
    ledger = trials.ledger
    claim = Claim(
        call.dtype,
        cases=call.form is not CallForm.LAUNCH,
        guarantees=call.op.guarantees,
        does_work=does_work and not ledger.rejected,
        output=output,
    )
    return CallVerdict(
        platform,
        first,
        known=known,
        unchecked=tuple(left_open(claim, ledger, trials.emulator_ledger)),
        has_gaps=bool(ledger.gaps),
        other_inputs_may_pass=not (ledger.gaps or ledger.unguarded or ledger.evidence.obstacles),
    )


def _launch_trial(op: Op, sample: Sample, platform: Platform) -> Trial:
    """A launch has no reference, so only its faults and the NaNs that it makes are findings."""
    key, trial = key_of(op, sample), Trial(sample)
    if fatal := without_calling(op, trial, key):
        return fatal
    fills = all_with(bridge.Fill.NAN) if platform.is_hardware else None
    kernel = KernelRun(op, sample, platform.emulating(finds_non_finite=True), key, fills)
    with kernel.recording():
        list(kernel.calls())
    return kernel.completing(trial)


class _CallTrials:
    """A trial for each autotune config and guarantee. On a GPU, an emulated one follows each."""

    def __init__(
        self,
        call: RealCall,
        platform: Platform,
        every_config: bool,
        second_engine: bool,
        calling: Callable[..., Any] | None,
    ) -> None:
        self._call, self._platform, self._every_config = call, platform, every_config
        self._emulates_too = second_engine and platform.is_hardware
        self._calling = calling
        self._elements = 0  # that the reference touched on the GPU
        self.ledger, self.emulator_ledger = Ledger(call.op), Ledger(call.op)

    def __iter__(self) -> Iterator[Trial]:
        config, configs = 0, 1
        while config < configs and not self.ledger.gaps:
            for trial in self._of_config(config):
                yield trial
                if self._every_config:
                    counts = [len(launch.candidates) for launch in trial.kernel.launches]
                    configs = max([configs, *counts])
            config += 1
        for guarantee in self._call.op.guarantees:
            yield from self._of_guarantee(guarantee)

    def _of_config(self, config: int) -> Iterator[Trial]:
        call, op, platform = self._call, self._call.op, self._platform
        case = Case({}, call.dtype, config=config, first_call=self._every_config and config == 0)
        sample = sample_of(call, case, platform.device)
        caught: Planted | None = None if config else frozenset()
        if call.form is CallForm.LAUNCH:
            trial = _launch_trial(op, sample, platform.emulating(mirrors=self._emulates_too))
        else:
            calling = None if config else self._calling
            trial = run_trial(op, sample, platform, caught=caught, calling=calling)
        self.ledger.add_case(trial)
        yield trial
        if self._emulates_too and call.form is not CallForm.LAUNCH and not trial.kernel.crashed:
            self._elements = trial.reference.elements
            second = second_opinion(op, sample, platform, self._elements, caught=caught)
            self.emulator_ledger.add_case(second)
            yield second

    def _of_guarantee(self, guarantee: Guarantee) -> Iterator[Trial]:
        call, op, platform = self._call, self._call.op, self._platform
        sample = sample_of(call, case_for(guarantee, op, Case({}, call.dtype), 1), platform.device)
        trial = run_sample(op, sample, platform, effort=Effort.DIAGNOSED)
        self.ledger.add_guarantee(trial)
        yield trial
        # The fake GPU's second device must not share the op's caches with a real one.
        had_two_gpus = guarantee is Guarantee.ANY_DEVICE and not trial.guarantee_untested
        if self._emulates_too and not (trial.kernel.crashed or had_two_gpus):
            second = second_opinion(op, sample, platform, self._elements)
            self.emulator_ledger.add_guarantee(second)
            yield second
