"""`kg.assert_matches`: judge one concrete case."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.wording import failure_lines
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.model.errors import DeclarationError, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.repro.calls.judging import judge_call
from kernelgauge.repro.calls.real_call import RealCall, call_of_pair
from kernelgauge.repro.calls.saving import save_failure
from kernelgauge.workers import pool
from kernelgauge.workers.isolation import Lost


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
    the op unchecked. A failure is stored as a bundle, whose `repro` command the message has.
    """
    __tracebackhide__ = True
    if not isinstance(inputs, Mapping):
        raise DeclarationError("kg.assert_matches: `inputs` must be a dict of arguments by name")
    call = call_of_pair(kernel, reference, (), inputs, **op_options)

    error: BaseException | Lost | None
    fatal = any(rule.kind in (Kind.CRASH, Kind.HANG) for rule in call.op.known)
    if fatal and pool.Start.like_this_process() is pool.Start.FORK:
        error = pool.run_one(_judge, call, start=pool.Start.FORK, stall_s=CheckSettings.timeout)
    else:  # in the caller's process, whose caches and mocks the kernel may rely on
        error = _judge(call)
    if isinstance(error, Lost):
        raise (DeclarationError if error.kind is Kind.EXCEPTION else Unsupported)(error.message)
    if isinstance(error, _InconclusiveInputs):
        if hypothesis := _running_hypothesis():
            hypothesis.reject()  # its other examples earn the pass, and it fails if there are none
        raise Unsupported(error.message)
    if error is not None:
        raise error


def _running_hypothesis() -> Any:
    """The module, if one of its tests is running."""
    hypothesis = sys.modules.get("hypothesis")
    return hypothesis if hypothesis and hypothesis.currently_in_test_context() else None


def _judge(call: RealCall, _: pool.Emit | None = None) -> BaseException | None:
    """Return the error to raise, if any."""
    verdict = judge_call(call, does_work=not _is_an_edge_case(call.inputs))
    if failure := verdict.failure:
        hypothesis = _running_hypothesis()
        # Of the many failures that Hypothesis meets while it shrinks, it reports only the last.
        if not hypothesis or hypothesis.control.current_build_context().is_final:
            failure = save_failure(call, verdict)
        error = AssertionError("\n".join(failure_lines(failure)))
        error.__cause__ = verdict.trial.kernel.error
        return error
    stale = [rule.reason for rule in call.op.known if rule not in verdict.known]
    if stale and not verdict.has_gaps:
        return _StaleKnown(f"the known fault no longer shows: {stale[0]}")
    if not verdict.unchecked:
        return None
    kind = _InconclusiveInputs if verdict.other_inputs_may_pass else Unsupported
    return kind("\n".join(verdict.unchecked))


def _is_an_edge_case(inputs: Mapping[str, Any]) -> bool:
    """An assertion on an input that is empty or not finite makes no claim that the op does work."""
    for tensor in tensors(inputs).values():
        has_floats = tensor.dtype in WIDER and tensor.layout == torch.strided
        if not tensor.numel() or (has_floats and not tensor.isfinite().all()):
            return True
    return False
