"""The runs that a trial hands to the judge, which makes none itself."""

from functools import partial

from kernelgauge import bridge
from kernelgauge.judge.oracle.rounding import KernelOracle
from kernelgauge.judge.outputs import Outputs
from kernelgauge.judge.runs import BeforeForward, ExactRun, JudgeRuns, LaunchStores
from kernelgauge.model.case import Sample
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.calls.lost_context import guarded_sample, stops_the_trial
from kernelgauge.trial.calls.reference_run import run_reference
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import isolation


def runs_for(op: Op, platform: Platform, key: str) -> JudgeRuns:
    """`key` names the case to the pool, should the kernel take the process down."""
    return JudgeRuns(
        build=partial(guarded_sample, op, device=platform.device),
        reference=partial(run_reference, op, device=platform.device),
        kernel=partial(_kernel_steps, op, platform, key),
        kernel_with_both_sums=partial(_with_both_sums, op, platform),
        exact=None if platform.is_hardware else partial(_exact_run, op, platform, key),
        gpu=platform.gpu,
        compiles_to_triton=platform.gpu_for(op) is not None,
    )


def _kernel_steps(op: Op, platform: Platform, key: str, sample: Sample) -> list[Outputs] | None:
    try:
        with isolation.guard(key):
            steps, _ = fresh_run(op, sample, platform)
    except Exception as error:
        if stops_the_trial(error, platform.device):
            raise
        return None  # The search has cases of its own to find that error.
    return steps


def _with_both_sums(op: Op, platform: Platform, sample: Sample) -> list[list[Outputs]]:
    try:
        modelled, _ = fresh_run(op, sample, platform)
        ideal, _ = fresh_run(op, sample, platform.emulating(ideal_dot=True))
    except Exception:  # The output is then judged as it is.
        return []
    return [modelled, ideal]


def _exact_run(
    op: Op,
    platform: Platform,
    key: str,
    sample: Sample,
    oracle: KernelOracle,
    before_forward: BeforeForward,
) -> ExactRun:
    case = sample.case
    hooks = bridge.ExactRunHooks(
        oracle.memory_for_launch, oracle.casts, [] if oracle.locates else None
    )
    hooks.waived = frozenset(platform.emulation.waived)
    hooks.shadowed_as = oracle.shadows.dtype_name_of
    tuning = platform.tuning(pick=case.config, first_call=case.first_call)
    side = Side(op, op.kernel, sample, platform.device, oracle)
    side.before_forward = before_forward
    with (
        isolation.guard(key),
        bridge.exact_session(platform.gpu_for(op), tuning, hooks) as session,
    ):
        steps = side.run(carried=not case.resync)
    if session.problem:  # The wrapper swallowed it.
        raise session.problem
    writes = hooks.writes or []
    return ExactRun(
        steps,
        oracle,
        has_launches=bool(session.launches),
        launch_sites=hooks.sites,
        took_address=hooks.took_address,
        addressed=hooks.addressed,
        stores=[
            LaunchStores(
                launch.kernel, launch.grid, stores, "block" if launch.cuda_arch else "program"
            )
            for launch, stores in writes
        ],
    )
