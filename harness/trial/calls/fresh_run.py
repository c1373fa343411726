"""The kernel's steps on a sample, with no call before them and no checks between them."""

from kernelgauge import bridge
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import ContextLost
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.lost_context import require_context
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform


def fresh_run(
    op: Op, sample: Sample, platform: Platform, *, draws_upstream: bool = False
) -> tuple[list[Outputs], list[bridge.Launch]]:
    """With `draws_upstream`, no reference has run, and the kernel draws the upstream gradients.

    A lost CUDA context counts as a crash under the caller's guard.
    """
    require_context(platform.device)
    side = Side(op, op.kernel, sample, platform.device, draws_upstream=draws_upstream)
    tuning = platform.tuning(sample.case.config)
    with bridge.session(
        platform.device, platform.gpu_for(op), tuning, platform.emulation
    ) as session:
        try:
            steps = side.run(carried=not sample.case.resync)
            platform.synchronize()
        except Exception as error:
            if lost := platform.context_lost(error):
                raise ContextLost(lost.finding.message) from error
            raise
        return steps, session.launches
