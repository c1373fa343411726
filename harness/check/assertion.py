"""`kg.assert_matches`: judge one concrete case."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.bridge import launch_mode
from kernelgauge.check.failures.approximation import with_advice
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.wording import failure_lines
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.judge.evidence import Planted
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.model.case import Case
from kernelgauge.model.declare import FixedInputs, op
from kernelgauge.model.errors import DeclarationError, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.gpus import most_like, name_of
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.model.options import Known, holds
from kernelgauge.trial.failures import failure_of
from kernelgauge.trial.guarantees import case_for, run_sample
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.obligations import Claim, left_open
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import run_trial
from kernelgauge.trial.second_opinion import second_opinion
from kernelgauge.trial.triage import triage
from kernelgauge.workers import pool
from kernelgauge.workers.devices import arch_of
from kernelgauge.workers.isolation import Lost

_Assertion = tuple[Op, torch.dtype, Platform]


class _InconclusiveInputs(Unsupported):
    """These inputs cannot earn a pass, though other inputs of the same op may."""


class _StaleKnown(AssertionError):
    """Exported scripts ignore it, by its `kind`. Older scripts go by its message's first words."""

    kind = Kind.STALE_KNOWN


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any] | None,
    inputs: Mapping[str, Any],
    **op_options: Any,
) -> None:
    """Raise AssertionError unless `kernel(**inputs)` matches `reference(**inputs)`.

    It is judged as a declared op is, with gradients and under every autotune config, on copies of
    `inputs`. `op_options` are those of `kg.op`. Raises `kg.Unsupported` where `check` would call
    the op unchecked.
    """
    __tracebackhide__ = True
    if not isinstance(inputs, Mapping):
        raise DeclarationError("kg.assert_matches: `inputs` must be a dict of arguments by name")
    inputs = private_copy(dict(inputs))
    given = list(tensors(inputs).values())
    floats = [tensor.dtype for tensor in given if tensor.dtype in WIDER and not tensor.is_complex()]
    dtype = min(floats, key=lambda found: found.itemsize, default=torch.float32)
    on_gpu = next((tensor.device for tensor in given if tensor.is_cuda), None)
    options = {"name": getattr(kernel, "__name__", "kernel"), **op_options}
    declared = op(kernel=kernel, reference=reference, **options)(FixedInputs(inputs))
    rules = [replace(rule, when=None) for rule in declared.known if _applies(rule, inputs)]
    gpu = most_like(arch_of("cuda")) if on_gpu else _emulated_gpu(declared)
    assertion = (
        replace(declared, known=tuple(rules)),
        dtype,
        Platform(on_gpu or torch.device("cpu"), gpu).emulating(host_apart=False),
    )

    error: BaseException | Lost | None
    fatal = any(rule.kind in (Kind.CRASH, Kind.HANG) for rule in rules)
    if fatal and pool.Start.like_this_process() is pool.Start.FORK:
        error = pool.run_one(
            _judge, assertion, start=pool.Start.FORK, stall_s=CheckSettings.timeout
        )
    else:  # in the caller's process, whose caches and mocks the kernel may rely on
        error = _judge(assertion)
    if isinstance(error, Lost):
        raise (DeclarationError if error.kind is Kind.EXCEPTION else Unsupported)(error.message)
    if isinstance(error, _InconclusiveInputs):
        hypothesis = sys.modules.get("hypothesis")
        if hypothesis and hypothesis.currently_in_test_context():
            hypothesis.reject()  # its other examples earn the pass, and it fails if there are none
        raise Unsupported(error.message)
    if error is not None:
        raise error


def _emulated_gpu(declared: Op) -> str:
    """The GPU of a surrounding `kg.emulate`, unless the op is only for other GPUs."""
    if launch_mode.cuda_is_faked():
        name = name_of(launch_mode.current().gpu)
        if name in declared.gpus or not declared.gpus:
            return name
    return declared.default_gpu


def _applies(rule: Known, inputs: Mapping[str, Any]) -> bool:
    """There are no params, so `when` is given the inputs. One that needs a param is not asked."""
    try:
        return holds(rule.when, inputs)
    except DeclarationError:
        return True


def _judge(assertion: _Assertion, _: pool.Emit | None = None) -> BaseException | None:
    """Return the error to raise, if any."""
    declared, dtype, platform = assertion
    ledger, emulator_ledger, reproduced = Ledger(declared), Ledger(declared), set[Known]()
    with platform.host(declared):
        for trial in _trials(ledger, emulator_ledger, dtype, platform):
            verdict = triage(declared, trial)
            if verdict.new:
                [failure] = with_advice(
                    declared,
                    [failure_of(trial, verdict.new[0])],
                    lambda changed: _trials(Ledger(changed), Ledger(changed), dtype, platform),
                )
                error = AssertionError("\n".join(failure_lines(failure)))
                error.__cause__ = trial.kernel.error
                return error
            reproduced.update(verdict.known)
    stale = [rule.reason for rule in declared.known if rule not in reproduced]
    if stale and not ledger.gaps:
        return _StaleKnown(f"the known fault no longer shows: {stale[0]}")
    does_work = not (ledger.rejected or _is_an_edge_case(declared))
    claim = Claim(dtype, guarantees=declared.guarantees, does_work=does_work)
    if not (sentences := left_open(claim, ledger, emulator_ledger)):
        return None
    is_for_any_input = ledger.gaps or ledger.unguarded or ledger.evidence.obstacles
    return (Unsupported if is_for_any_input else _InconclusiveInputs)("\n".join(sentences))


def _is_an_edge_case(declared: Op) -> bool:
    """An assertion on an input that is empty or not finite makes no claim that the op does work."""
    assert isinstance(declared.builder, FixedInputs)
    for tensor in tensors(declared.builder.inputs).values():
        has_floats = tensor.dtype in WIDER and tensor.layout == torch.strided
        if not tensor.numel() or (has_floats and not tensor.isfinite().all()):
            return True
    return False


def _trials(
    ledger: Ledger, emulator_ledger: Ledger, dtype: torch.dtype, platform: Platform
) -> Iterator[Trial]:
    """A trial for each autotune config and guarantee. On a GPU, an emulated one follows each."""
    declared, config, configs, elements = ledger.op, 0, 1, 0
    while config < configs and not ledger.gaps:
        case = Case({}, dtype, config=config, first_call=config == 0)
        sample = build_sample(declared, case, platform.device)
        caught: Planted | None = None if config else frozenset()
        trial = run_trial(declared, sample, platform, caught=caught)
        ledger.add_case(trial)
        yield trial
        if platform.is_hardware and not trial.kernel.crashed:
            elements = trial.reference.elements
            second = second_opinion(declared, sample, platform, elements, caught=caught)
            emulator_ledger.add_case(second)
            yield second
        configs = max([configs, *(len(launch.candidates) for launch in trial.kernel.launches)])
        config += 1
    for guarantee in declared.guarantees:
        case = case_for(guarantee, declared, Case({}, dtype), 1)
        sample = build_sample(declared, case, platform.device)
        trial = run_sample(declared, sample, platform, effort=Effort.DIAGNOSED)
        ledger.add_guarantee(trial)
        yield trial
        # The fake GPU's second device must not share the op's caches with a real one.
        had_two_gpus = guarantee is Guarantee.ANY_DEVICE and not trial.guarantee_untested
        if platform.is_hardware and not (trial.kernel.crashed or had_two_gpus):
            emulator_ledger.add_guarantee(
                second := second_opinion(declared, sample, platform, elements)
            )
            yield second
