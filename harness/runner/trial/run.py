"""Run one sample through the kernel, and judge it. The CLI, pytest and `repro` all end up here."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.generate.build import written_inputs
from kernelgauge.generate.copies import map_tensors, private_copy, tensors
from kernelgauge.judge import explain
from kernelgauge.judge.allowance import as_numbers
from kernelgauge.judge.compare import Comparison
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import (
    KernelFault,
    Unsupported,
    UsageError,
    describe,
    finding_of,
    raised_at,
)
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.runner.trial import effects
from kernelgauge.runner.trial.expectation import Expectation
from kernelgauge.runner.trial.sides import Outputs, Side, carry, mutated, refill


class DeviceLost(Exception):
    """A kernel left the CUDA context unusable. Nothing more can run in this process."""


@dataclass(frozen=True)
class Platform:
    """Where ops run."""

    device: torch.device
    gpu: str = "h100"  # the one that a CPU passes for

    def gpu_for(self, op: Op) -> str | None:
        return None if op.devices == ("cpu",) else self.gpu

    def host(self, op: Op) -> contextlib.AbstractContextManager[Any]:
        """The setting in which to call any of the user's code."""
        if self.device.type == "cuda" or self.gpu_for(op) is None:
            return contextlib.nullcontext()
        return bridge.impersonate(self.gpu)


@dataclass
class Trial:
    """What came of one sample."""

    sample: Sample
    findings: list[Finding] = field(default_factory=list)
    mismatches: dict[Finding, Comparison] = field(default_factory=dict)
    unchecked: str | None = None
    error: BaseException | None = None  # what the kernel raised, for a debugger
    rejected: bool = False  # it raised, as it had to
    launches: list[bridge.Launch] = field(default_factory=list)
    forward_launches: int = 0
    empty: bool = False  # an input or a result has no elements
    notes: list[str] = field(default_factory=list)
    margin: float = 0.0
    names: set[str] = field(default_factory=set)  # of all outputs, empty ones too
    compared: set[str] = field(default_factory=set)
    telling: set[str] = field(default_factory=set)  # where zeros, or doing nothing, would fail
    excused: int = 0
    operators: int = 0  # in the reference; with `elements`, a measure of the work
    elements: int = 0

    @property
    def blocks(self) -> set[int]:
        constants = (value for launch in self.launches for value in launch.constants.values())
        return {value for value in constants if type(value) is int and value > 1}

    @property
    def configs(self) -> dict[str, str]:
        """The config that each autotuned kernel ran with."""
        return {launch.kernel: launch.config for launch in self.launches if launch.config}

    @property
    def falls_back(self) -> bool:
        """It ran to its end on inputs that are not empty, and launched nothing."""
        return not (self.forward_launches or self.empty or self.error or self.unchecked)


def run_trial(
    op: Op,
    sample: Sample,
    stage: Platform,
    *,
    closest: float = 0.0,
    on_kernel: Callable[[bool], None] = lambda _: None,
) -> Trial:
    """Call this inside `stage.host(op)`. `on_kernel` hears when the kernel starts and ends."""
    trial = Trial(sample)
    rule = next((rule for rule in op.rejects if holds(rule.when, sample.case.params)), None)
    try:
        expectation = None
        if op.reference is not None and rule is None:
            expectation = Expectation(op, sample, stage.device)
            trial.operators, trial.elements = (
                expectation.oracle.operators,
                expectation.oracle.elements,
            )
        sample = expectation.sample if expectation else sample
        on_kernel(True)
        steps = _run_kernel(op, sample, stage, trial)
        on_kernel(False)
        if rule is not None:
            _judge_rejection(trial, rule.error)
            return trial
        stopped, trial.findings = trial.findings, []
        for step, outputs in enumerate(steps, 1):
            found = _judge_step(op, sample, step, outputs, expectation, trial, closest)
            trial.findings += [_at_step(op, trial, finding, step) for finding in found]
            if found and not op.known:  # later steps only repeat it
                return trial
        trial.findings += stopped
    except Unsupported as error:
        trial.unchecked = str(error)
    except torch.OutOfMemoryError as error:
        trial.unchecked = f"out of memory: {describe(error)}"
    return trial


def _at_step(op: Op, trial: Trial, finding: Finding, step: int) -> Finding:
    if op.steps == 1:
        return finding
    state = "the reference's" if trial.sample.case.resync else "its own"
    message = f"step {step} is the first bad one (from {state} state). {finding.message}"
    placed = replace(finding, message=message, step=step)
    if finding in trial.mismatches:
        trial.mismatches[placed] = trial.mismatches.pop(finding)
    return placed


def _run_kernel(op: Op, sample: Sample, stage: Platform, trial: Trial) -> list[Outputs]:
    """The steps that ran to their end. What stopped the next one goes into `trial`."""
    case = sample.case
    steps: list[Outputs] = []
    side = Side(op, op.kernel, sample, stage.device, leads=op.reference is None)
    tuning = bridge.Tuning(pick=case.config, first_call=case.first_call)
    with bridge.session(stage.device, stage.gpu_for(op), tuning) as session:
        try:
            earlier = None
            if case.second_call and sample.earlier is not None:
                earlier = side.call(private_copy(sample.earlier), 1)
            already = len(session.launches)

            def count_forward(_: Outputs) -> None:
                if not steps:
                    trial.forward_launches = len(session.launches) - already

            side.after_forward = count_forward
            for step, given in enumerate(sample.steps, 1):
                inputs = private_copy(given)
                if earlier and not steps:
                    inputs = refill(earlier.inputs, inputs)
                if steps and not case.resync:
                    inputs = carry(op, inputs, steps[-1].inputs)
                outputs = side.call(inputs, step)
                if stage.device.type == "cuda":
                    torch.cuda.synchronize()
                if session.problem:  # the wrapper swallowed it
                    raise session.problem
                outputs.findings += _side_effects(op, sample, step, outputs, earlier)
                steps.append(outputs)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            _check_device(stage.device, error)
            _record_error(op, trial, session.problem or error, len(steps) + 1)
        trial.launches, trial.notes = list(session.launches), list(session.notes)
    return steps


def _side_effects(
    op: Op, sample: Sample, step: int, outputs: Outputs, earlier: Outputs | None
) -> Iterable[Finding]:
    before = sample.steps[step - 1]
    given = {name: grad for (at, name), grad in sample.upstream.items() if at == step}
    yield from effects.modified_inputs(op, outputs.inputs, before)
    yield from effects.modified_upstream(op, outputs, given)
    if outputs.upstream:
        yield from effects.modified_results(outputs, "backward", written_inputs(op, outputs.inputs))
    if earlier and step == 1 and not outputs.upstream:
        yield from effects.modified_results(earlier, "the next call", earlier.inputs)
    yield from effects.broken_properties(op, outputs.result, outputs.inputs, before)


def _check_device(device: torch.device, error: BaseException) -> None:
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            raise DeviceLost(f"the CUDA context is unusable after {describe(error)}") from error


def _record_error(op: Op, trial: Trial, error: BaseException, step: int) -> None:
    trial.error = error
    if isinstance(error, Unsupported):
        trial.unchecked = str(error)
        return
    if isinstance(error, KernelFault):
        finding = finding_of(error)
    elif isinstance(error, bridge.COMPILE_ERRORS):
        finding = Finding(Kind.COMPILE, f"the kernel does not compile: {describe(error)}")
    else:
        message = f"the kernel raised {describe(error)}"
        finding = Finding(Kind.EXCEPTION, message, type(error).__name__, raised_at(error))
    trial.findings.append(_at_step(op, trial, finding, step))


def _judge_rejection(trial: Trial, wanted: Any) -> None:
    error = trial.error
    if isinstance(error, wanted) and not isinstance(error, KernelFault | Unsupported):
        trial.findings, trial.rejected = [], True
    elif trial.unchecked is None:
        names = " or ".join(e.__name__ for e in (wanted if isinstance(wanted, tuple) else [wanted]))
        instead = f"raised {describe(error)}" if error else "returned"
        message = f"the kernel must raise {names} for this case, but it {instead}"
        trial.findings = [Finding(Kind.NOT_REJECTED, message)]


def _judge_step(
    op: Op,
    sample: Sample,
    step: int,
    outputs: Outputs,
    expectation: Expectation | None,
    trial: Trial,
    closest: float,
) -> list[Finding]:
    before = sample.steps[step - 1]
    everything = [*tensors(before).values(), *tensors(outputs.values).values()]
    trial.names |= set(outputs.values)
    trial.empty |= not (tensors(outputs.values) and all(t.numel() for t in everything))
    if op.properties and not trial.empty:
        trial.compared.add("properties")
        if not trial.telling and _properties_reject_zeros(op, outputs, before):
            trial.telling.add("properties")
    plain = expectation.reference[step - 1] if expectation else None
    found = list(effects.unwritten(outputs, plain, trial.blocks))
    if expectation is None or plain is None:
        return found + outputs.findings
    exact = expectation.exact[step - 1]
    # Rounding may change a shape that depends on values; then either one is right.
    misfits = list(effects.form(op, outputs, exact))
    if misfits and not list(effects.form(op, outputs, plain)):
        return found + outputs.findings
    found += misfits
    skipped = {finding.subject for finding in found}
    for name in effects.comparable_names(op, outputs, exact):
        actual = outputs.values.get(name)
        if not isinstance(actual, torch.Tensor) or name in skipped or not actual.numel():
            continue
        if misfits and (name in exact.gradients or actual.shape != exact.values[name].shape):
            continue
        comparison = expectation.compare(step, name, actual, max(closest, trial.margin))
        trial.compared.add(name)
        trial.excused += comparison.excused
        if name not in trial.telling and _is_telling(comparison, mutated(op, before).get(name)):
            trial.telling.add(name)
        if comparison.margin <= 1:
            trial.margin = max(trial.margin, comparison.margin)
            continue
        message = explain.summary(comparison, trial.blocks)
        if name in outputs.missing:
            message = (
                f"{name} is missing: no gradient reached this input, but the reference has one"
            )
        finding = Finding(
            Kind.GRADIENT if name in exact.gradients else Kind.MISMATCH, message, name
        )
        trial.mismatches[finding] = comparison
        found.append(finding)
    return found + outputs.findings


def _is_telling(comparison: Comparison, before: Any) -> bool:
    if isinstance(before, torch.Tensor):
        unchanged = as_numbers(before.detach())
        if unchanged.shape == comparison.expected.shape and not comparison.would_reject(unchanged):
            return False
    return comparison.would_reject(0)


def _properties_reject_zeros(op: Op, outputs: Outputs, before: dict[str, Any]) -> bool:
    zeros = map_tensors(lambda _, tensor: torch.zeros_like(tensor), outputs.result)
    return any(effects.broken_properties(op, zeros, private_copy(before), before))
