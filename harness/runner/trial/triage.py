"""Decide what a trial's findings mean for its op. Every entry point asks here, and only here."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelgauge.model.errors import KernelFault, Unsupported, describe
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import Known, Rejects, holds
from kernelgauge.model.status import Status
from kernelgauge.runner.trial.records import Trial


@dataclass(frozen=True)
class Triage:
    new: tuple[Finding, ...]  # these fail the op
    known: Mapping[Known, Finding]  # the first finding that each `kg.known` covers
    applicable: tuple[Known, ...]  # those whose `when` holds, whether or not their fault showed
    unchecked: str | None
    rejected: bool  # the kernel raised, as `kg.rejects` requires

    @property
    def status(self) -> Status:
        return Status.of(failed=self.new, unchecked=self.unchecked, known=self.known)


def required_rejection(op: Op, params: Mapping[str, object]) -> Rejects | None:
    return next((rule for rule in op.rejects if holds(rule.when, params)), None)


def triage(op: Op, trial: Trial) -> Triage:
    params, findings, rejected = trial.sample.case.params, trial.findings, False
    if trial.called and not trial.unchecked and (rejection := required_rejection(op, params)):
        error = trial.error
        ours = isinstance(error, KernelFault | Unsupported)
        rejected = isinstance(error, rejection.error) and not ours
        findings = () if rejected else (_not_rejected(rejection, error),)
    rules = tuple(rule for rule in op.known if holds(rule.when, params))
    known = {rule: one for rule in rules for one in reversed(findings) if rule.covers(one)}
    new = tuple(one for one in findings if not any(rule.covers(one) for rule in rules))
    return Triage(new, known, rules, trial.unchecked, rejected)


def _not_rejected(rule: Rejects, error: BaseException | None) -> Finding:
    wanted = rule.error if isinstance(rule.error, tuple) else (rule.error,)
    names = " or ".join(one.__name__ for one in wanted)
    instead = f"raised {describe(error)}" if error else "returned"
    message = f"the kernel must raise {names} for this case, but it {instead}"
    return Finding(Kind.NOT_REJECTED, message)
