"""The tests of the guarantees. Each file here that is named after one has:

- `BREACH`, a clause that says in what setting it failed;
- `test(probe)`, which gives a trial whose findings are the breaches, or None if it cannot tell;
- `vary(op, case, index)`, if its `index`-th case needs more than a search draws.
"""

import importlib
from dataclasses import replace
from typing import Any

from kernelgauge.bridge.torch.dispatch.tracing import without_recompile_limit
from kernelgauge.generate.build import build_sample
from kernelgauge.judge.evidence import Evidence
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import PLAIN, Case, Sample
from kernelgauge.model.errors import leaves_unchecked
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.earlier_tuning import after_earlier_tuning
from kernelgauge.trial.calls.kernel_run import unchecked_for
from kernelgauge.trial.guarantees.probe import PlainFault, Probe
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import key_of, run_trial, without_calling
from kernelgauge.trial.triage import past_known_faults, required_rejection, triage

_TESTS = {name: importlib.import_module(f"{__name__}.{name}") for name in Guarantee}
_VARY_THE_INPUTS = (Guarantee.ALIASED_INPUTS, Guarantee.NONFINITE_INPUTS)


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
        platform = after_earlier_tuning(op, sample, platform, key_of(op, sample))
        return run_trial(op, sample, platform, effort=effort, **options)
    if required_rejection(op, sample.case.params):
        return Trial(sample, guarantee_untested=True)
    first_step = replace(
        sample, steps=sample.steps[:1], case=replace(sample.case, second_call=False)
    )
    platform = past_known_faults(op, sample.case.params, platform)
    probe = Probe(replace(op, steps=1), first_step, platform, effort, sample.case)
    try:
        lost = without_calling(op, Trial(sample), key_of(op, first_step))
        trial = lost or _TESTS[guarantee].test(probe)
    except PlainFault as fault:
        return replace(
            fault.trial, sample=replace(sample, case=replace(sample.case, guarantee=None))
        )
    except Exception as error:
        if not leaves_unchecked(error):
            raise
        trial = unchecked_for(Trial(sample), error)
    if trial is None:
        return Trial(sample, guarantee_untested=True)
    findings = [finding for finding in trial.findings if finding.kind is not Kind.FALLBACK]
    excused = _known_in_a_plain_call(probe, findings)
    breaches = {
        finding: _breach(guarantee, finding) for finding in findings if finding not in excused
    }
    # If the values are wrong or missing in any call, they cannot show that the guarantee holds.
    is_hidden = trial.kernel.error is not None or trial.kernel.crashed
    if excused and not breaches and (is_hidden or any(map(trial.outputs.mismatches.get, excused))):
        return Trial(sample, guarantee_untested=True)
    trial = trial.with_findings(breaches)
    return replace(
        trial,
        sample=sample,
        unchecked=trial.unchecked and f"the guarantee {guarantee}: {trial.unchecked}",
        notes=(),
        outputs=replace(trial.outputs, evidence=Evidence()),
    )


def _known_in_a_plain_call(probe: Probe, findings: list[Finding]) -> list[Finding]:
    """The findings that a `kg.known` covers, if an ordinary call of the case has them too."""
    new = triage(probe.op, Trial(probe.sample, tuple(findings))).new
    covered = [
        finding for finding in findings if finding not in new and finding.kind is not Kind.GUARANTEE
    ]
    if not covered:
        return []
    if probe.case.guarantee in _VARY_THE_INPUTS:
        case = replace(probe.sample.case, guarantee=None, specs=(PLAIN,))
        probe = replace(probe, sample=build_sample(probe.op, case, probe.platform.device))
    shown = {(finding.kind, finding.subject) for finding in probe.judged_plain.findings}
    return [finding for finding in covered if (finding.kind, finding.subject) in shown]


def _breach(guarantee: Guarantee, finding: Finding) -> Finding:
    message = f"{guarantee} does not hold. {_TESTS[guarantee].BREACH}, {finding.message}"
    return replace(finding, kind=Kind.GUARANTEE, message=message, subject=str(guarantee))
