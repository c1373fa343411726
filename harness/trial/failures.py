"""Turn a trial's finding into a failure that a person can read and rerun."""

from kernelgauge.call import differentiable
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.diagnosis import explain
from kernelgauge.model.case import PLAIN, Sample
from kernelgauge.model.findings import Engine, Finding
from kernelgauge.model.op import dtype_name, format_params
from kernelgauge.model.status import Failure
from kernelgauge.trial.calls.earlier_tuning import borrowed_configs
from kernelgauge.trial.records import Trial

_MOST_LISTED = 6


def circumstances(sample: Sample, configs: dict[str, str]) -> tuple[str, ...]:
    """How a sample differs from a plain one: normal values, contiguous, every gradient."""
    case, said = sample.case, []
    inputs = sample.steps[0] if sample.steps else {}
    for path, tensor in tensors(inputs).items():
        spec = sample.specs.get(path, PLAIN)
        if spec != PLAIN and tensor.numel():
            strides = f" (strides {tensor.stride()})" if not tensor.is_contiguous() else ""
            said.append(f"{path}: {spec}{strides}")
    said = said[:_MOST_LISTED] + ["..."] * (len(said) > _MOST_LISTED)
    for (step, name), grad in sample.upstream.items():
        if step == 1 and not grad.is_contiguous():
            said.append(f"upstream gradient of {name}: strides {grad.stride()}")
    if values := {spec.values for spec in case.upstream} - {PLAIN.values}:
        said += [f"upstream gradient: {', '.join(sorted(values))}"] * bool(sample.upstream)
    if frozen := [p for at, p in enumerate(differentiable(inputs)) if case.frozen >> at & 1]:
        said.append(f"frozen: {', '.join(frozen[:_MOST_LISTED])}")
    if case.unused and sample.upstream:
        said.append(f"only {', '.join({name: 0 for _, name in sample.upstream})} gets a gradient")
    said += [f"autotune config of {kernel}: {config}" for kernel, config in configs.items()]
    if case.first_call and configs:
        said.append("the first call, in which the autotuner times its configs")
    if case.second_call:
        between = "the op's largest call between capture and replay"
        said.append(
            between if case.guarantee else "a second call, with new values at the same addresses"
        )
    return tuple(said)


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
        engine=Engine.GPU if trial.is_on_a_gpu else Engine.EMULATOR,
        disagreement=mismatch is not None and mismatch.emulator_agrees is False,
        lost_process=trial.kernel.crashed,
    )
