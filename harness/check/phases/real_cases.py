"""Judge the bundles of real calls that an op keeps among its `cases`."""

from dataclasses import replace
from pathlib import Path

from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.bundle_header import read_manifest
from kernelgauge.repro.calls.judging import judge_call
from kernelgauge.repro.calls.loading import kept_call, lost_kernels
from kernelgauge.repro.calls.real_call import CallForm


def judge_real_cases(runner: CaseRunner, log: FindingLog) -> None:
    """Such a call has no params, so it is not shrunk. Its data goes into no bundle or report."""
    op, platform = runner.op, runner.platform.emulating(host_apart=False)
    for path in op.cases:
        if not isinstance(path, Path) or "call" not in read_manifest(path):
            continue
        bundle = read_bundle(path, platform.device)
        if runner.dtype != bundle.dtype_in(op):
            continue
        runner.beat()
        call = kept_call(bundle, path, op)
        verdict = judge_call(call, platform, second_engine=False, output=bundle.finding.subject)
        if failure := verdict.failure:
            log.lost_process |= failure.lost_process
            kept = str(path.absolute())
            log.failures.append(replace(failure, worst=(), bundle=kept, has_real_data=True))
            return
        lost = [] if call.form is CallForm.OP else lost_kernels(bundle, verdict.trial)
        # A GPU has no exact run, so what it cannot show is left to the emulator beside it.
        if verdict.has_gaps or not runner.settings.is_beside_the_emulator:
            for sentence in [*verdict.unchecked, *lost]:
                runner.ledger.add_gap(f"the case {path.name}: {sentence}")
