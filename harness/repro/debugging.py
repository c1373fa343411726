"""`repro --pdb`: open a debugger on a stored case, in this process."""

import pdb
from typing import Any

import torch

from kernelgauge.generate.copies import private_copy
from kernelgauge.model.findings import Kind
from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.inside.debugger import step_through
from kernelgauge.repro.inside.failing import NothingToShow
from kernelgauge.repro.replay import ReplayJob, rerun_bundle, rerun_dump


def debug(job: ReplayJob) -> None:
    """Stop at the kernel's line that the job looks at, or where it raised, or else at the call."""
    bundle = None if job.dump else read_bundle(job.path, job.platform.device)
    done = rerun_bundle(job, bundle) if bundle else rerun_dump(job)
    op, trial = done.op, done.trial
    names: dict[str, Any] = {"torch": torch, "kernel": op.kernel, "reference": op.reference}
    if trial.sample.steps:
        names["inputs"] = private_copy(trial.sample.steps[0])
        names["upstream"] = {name: grad for (_, name), grad in trial.sample.upstream.items()}
    if seen := next(iter(trial.outputs.mismatches.values()), bundle and bundle.seen):
        names |= {"actual": seen.actual, "expected": seen.expected, "allowed": seen.allowed}
    if job.look:
        try:
            step_through(done.failing_program(job.look), names)
            return
        except NothingToShow as reason:
            print(f"--pdb cannot stop in the kernel: {reason}")
    with done.platform.host(op):
        error = trial.kernel.error
        if error is not None and trial.findings and trial.findings[0].kind is Kind.EXCEPTION:
            pdb.post_mortem(error.__traceback__)
            return
        print(f"In scope: {', '.join(names)}. Try: debug kernel(**inputs)")
        pdb.run("pass", names)
