"""`kg.assert_matches`: judge one concrete case."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.judge.oracle import WIDER
from kernelgauge.model.case import Case
from kernelgauge.model.declare import FixedInputs, op
from kernelgauge.model.errors import DeclarationError, Unsupported
from kernelgauge.runner.check.wording import failure_lines
from kernelgauge.runner.trial.failures import failure_of
from kernelgauge.runner.trial.run import Platform, run_trial


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any] | None,
    inputs: Mapping[str, Any],
    **op_options: Any,
) -> None:
    """Raise AssertionError unless `kernel(**inputs)` matches `reference(**inputs)`.

    It is judged as a declared op is, with gradients and under every autotune config, on copies of
    `inputs`. `op_options` are those of `kg.op`. Raises `kg.Unsupported` if it cannot be checked.
    """
    __tracebackhide__ = True
    if not isinstance(inputs, Mapping):
        raise DeclarationError("kg.assert_matches: `inputs` must be a dict of arguments by name")
    inputs = private_copy(dict(inputs))
    given = list(tensors(inputs).values())
    floats = [tensor.dtype for tensor in given if tensor.dtype in WIDER and not tensor.is_complex()]
    dtype = min(floats, key=lambda one: one.itemsize, default=torch.float32)
    on_gpu = next((tensor.device for tensor in given if tensor.is_cuda), None)
    stage = Platform(on_gpu or torch.device("cpu"))
    options = {"name": getattr(kernel, "__name__", "kernel"), **op_options}
    declared = op(kernel=kernel, reference=reference, **options)(FixedInputs(inputs))

    config, configs, known = 0, 1, set()
    while config < configs:
        case = Case({}, dtype, config=config, first_call=config == 0)
        with stage.host(declared):
            trial = run_trial(
                declared, build_sample(declared, case, stage.device), stage, closest=1
            )
        for finding in trial.findings:
            rules = {rule for rule in declared.known if rule.covers(finding)}
            if not rules:
                failure = failure_of(declared, trial, finding, stage, None)
                raise AssertionError("\n".join(failure_lines(failure))) from trial.error
            known |= rules
        if trial.unchecked:
            raise Unsupported(trial.unchecked)
        if not (trial.names or trial.rejected or trial.findings or declared.properties):
            raise Unsupported("nothing was compared: the op returns None and has no `mutates`")
        configs = max((len(launch.configs) for launch in trial.launches), default=1)
        config += 1
    for rule in set(declared.known) - known:
        raise AssertionError(f"the known fault no longer shows: {rule.reason}")
