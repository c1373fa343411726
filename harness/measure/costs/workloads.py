"""Find the faults that only production sizes show: int32 offsets that wrap, and grid limits."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kernelgauge import bridge
from kernelgauge.bridge.triton import child
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.surveys import Surveyor
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import KernelFault, Unsupported, finding_of
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op, dtype_name, format_params

# Block sizes decide the grid, so the autotuner's pick matters. Each costs a front-end run.
_MOST_CONFIGS = 8


def check_workloads(
    op: Op, dtypes: Sequence[torch.dtype], gpu: str = bridge.DEFAULT_GPU
) -> tuple[list[Finding], list[str]]:
    """The findings of a dry run at each workload, and the reasons why any part is unchecked."""
    findings: list[Finding] = []
    unchecked: list[str] = []
    for workload in op.workloads:
        for dtype in workload.dtypes:
            if dtype not in dtypes:
                continue
            place = f"at the workload {format_params(workload.params)} in {dtype_name(dtype)}"
            finding, reasons = check_plan(DryRunPlan(op, workload.params, dtype, gpu))
            if finding is not None:
                findings.append(replace(finding, message=f"{finding.message} ({place})"))
            unchecked += [f"overflow and grid limits {place}: {reason}" for reason in reasons]
    return findings, unchecked


def picks_among(configs: int) -> range:
    """The indices of up to _MOST_CONFIGS evenly spread configs, out of `configs`."""
    return range(0, configs, -(-configs // _MOST_CONFIGS) or 1)


def check_plan(plan: DryRunPlan) -> tuple[Finding | None, list[str]]:
    """What one dry run finds under those picks, and why any part of it is unchecked."""
    survey = Surveyor()
    reasons: list[str] = []
    configs = 1

    def on_launch(phase: str, launch: bridge.DryLaunch) -> None:
        nonlocal configs
        configs = max(configs, len(launch.configs))
        try:
            reasons.extend(survey(launch).unchecked)
        except Unsupported as reason:  # the later launches can still be checked
            reasons.append(str(reason))

    finding, pick = None, 0
    try:
        while pick < configs:
            Tracer(replace(plan, pick=pick), on_launch).trace()
            pick += picks_among(configs).step
    except KernelFault as fault:
        finding = finding_of(fault)
    except bridge.COMPILE_ERRORS as error:
        finding = Finding(Kind.COMPILE, f"a kernel does not compile: {child.describe(error)}")
    except Unsupported as reason:
        reasons.append(str(reason))
    return finding, list(dict.fromkeys(reasons))
