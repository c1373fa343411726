"""The tests of the guarantees. Each file here that is named after one has:

- `BREACH`, a clause that says in what setting it failed;
- `test(probe)`, which gives a trial whose findings are the breaches, or None if it cannot tell;
- `vary(op, case, index)`, if its `index`-th case needs more than a search draws.
"""

import importlib
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.dispatch.tracing import without_recompile_limit
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import Unsupported, describe
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.runner.trial.evidence import Evidence
from kernelgauge.runner.trial.guarantees.probe import PlainFault, Probe
from kernelgauge.runner.trial.judgement import Effort
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.run import key_of, run_trial, without_calling
from kernelgauge.runner.trial.triage import required_rejection, triage

_TESTS = {one: importlib.import_module(f"{__name__}.{one}") for one in Guarantee}


def case_for(guarantee: Guarantee, op: Op, case: Case, index: int) -> Case:
    case = replace(case, guarantee=guarantee, first_call=False, second_call=False, resync=False)
    vary = getattr(_TESTS[guarantee], "vary", None)
    return vary(op, case, index) if vary else case


@without_recompile_limit()
def run_sample(
    op: Op, sample: Sample, platform: Platform, *, effort: Effort, **options: Any
) -> Trial:
    """`run_trial`, or the test of the guarantee that the case names."""
    guarantee = sample.case.guarantee
    if guarantee is None:
        return run_trial(op, sample, platform, effort=effort, **options)
    if required_rejection(op, sample.case.params):
        return Trial(sample, moot=True)
    first_step = replace(
        sample, steps=sample.steps[:1], case=replace(sample.case, second_call=False)
    )
    probe = Probe(replace(op, steps=1), first_step, platform, effort, sample.case)
    try:
        lost = without_calling(op, Trial(sample), key_of(op, first_step))
        trial = lost or _TESTS[guarantee].test(probe)
    except PlainFault as fault:
        return replace(
            fault.trial, sample=replace(sample, case=replace(sample.case, guarantee=None))
        )
    except (Unsupported, torch.OutOfMemoryError) as error:
        trial = Trial(sample, unchecked=describe(error))
    if trial is None:
        return Trial(sample, moot=True)
    breaches = {
        one: _breach(guarantee, one)
        for one in triage(op, trial).new
        if one.kind is not Kind.FALLBACK
    }
    return replace(
        trial,
        sample=sample,
        findings=tuple(breaches.values()),
        mismatches={
            breaches[one]: seen for one, seen in trial.mismatches.items() if one in breaches
        },
        unchecked=trial.unchecked and f"the guarantee {guarantee}: {trial.unchecked}",
        notes=(),
        evidence=Evidence(),
    )


def _breach(guarantee: Guarantee, finding: Finding) -> Finding:
    message = f"{guarantee} does not hold. {_TESTS[guarantee].BREACH}, {finding.message}"
    return replace(finding, kind=Kind.GUARANTEE, message=message, subject=str(guarantee))
