"""Turn a trial's finding into a failure that a person can read and rerun."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernelgauge.call import differentiable
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.diagnosis import explain
from kernelgauge.model.case import PLAIN, Sample
from kernelgauge.model.findings import EngineKind, Finding
from kernelgauge.model.op import dtype_name, format_params
from kernelgauge.model.status import Failure
from kernelgauge.trial.calls.earlier_tuning import borrowed_configs
from kernelgauge.trial.records import Trial
from kernelgauge.trial.value_words import values_in_words

_MOST_LISTED = 6


def _unusual_inputs(sample: Sample, inputs: Mapping[str, Any]) -> list[str]:
    """A line for each input whose values are not normal, or which is not contiguous."""
    lines: list[str] = []
    for path, tensor in tensors(inputs).items():
        spec = sample.specs.get(path, PLAIN)
        if spec == PLAIN or not tensor.numel():
            continue
        if len(lines) == _MOST_LISTED:
            return [*lines, "..."]
        if spec.values != PLAIN.values:
            spec = replace(spec, values=values_in_words(spec.values, tensor))
        strides = "" if tensor.is_contiguous() else f" (strides {tensor.stride()})"
        lines.append(f"{path}: {spec}{strides}")
    return lines


def circumstances(sample: Sample, configs: dict[str, str]) -> tuple[str, ...]:
    """How a sample differs from a plain one: normal values, contiguous, every gradient."""
    case = sample.case
    inputs = sample.steps[0] if sample.steps else {}
    lines = _unusual_inputs(sample, inputs)
    for (step, name), grad in sample.upstream.items():
        if step == 1 and not grad.is_contiguous():
            lines.append(f"upstream gradient of {name}: strides {grad.stride()}")
    kinds = {spec.values for spec in case.upstream} - {PLAIN.values}
    if kinds and sample.upstream:
        lines.append(f"upstream gradient: {', '.join(sorted(kinds))}")
    if frozen := [path for at, path in enumerate(differentiable(inputs)) if case.frozen >> at & 1]:
        lines.append(f"frozen: {', '.join(frozen[:_MOST_LISTED])}")
    if case.unused and sample.upstream:
        used = dict.fromkeys(name for _, name in sample.upstream)
        lines.append(f"only {', '.join(used)} gets a gradient")
    lines += [f"autotune config of {kernel}: {config}" for kernel, config in configs.items()]
    if case.first_call and configs:
        lines.append("the first call, in which the autotuner times its configs")
    if case.second_call and case.guarantee:
        lines.append("the op's largest call between capture and replay")
    elif case.second_call:
        lines.append("a second call, with new values at the same addresses")
    return tuple(lines)


def failure_of(trial: Trial, finding: Finding, known: str = "") -> Failure:
    case, mismatch = trial.sample.case, trial.outputs.mismatches.get(finding)
    said = (*circumstances(trial.sample, trial.needed_configs), *borrowed_configs(trial))
    if trial.slice_of:
        said += (f"a slice of the workload {trial.slice_of}",)
    return Failure(
        finding,
        dtype_name(case.dtype),
        format_params(case.params),
        said,
        tuple(explain.worst_elements(mismatch)) if mismatch else (),
        explain.error_map(mismatch) if mismatch else (),
        known=known,
        engine=EngineKind.GPU if trial.is_on_a_gpu else EngineKind.EMULATOR,
        disagreement=mismatch is not None and mismatch.emulator_agrees is False,
        lost_process=trial.kernel.crashed,
    )
