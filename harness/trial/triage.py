"""Decide what a trial's findings mean for its op. Every entry point asks here, and only here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from kernelgauge.model.errors import KernelFault, Unsupported, describe
from kernelgauge.model.findings import SHOWN_BY_ANY_GPU, Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import Known, Rejects, holds
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial

# A GPU goes on after these faults, so the emulator can too.
SILENT: Final = (
    Kind.RACE,
    Kind.UNINITIALIZED,
    Kind.OUT_OF_BOUNDS,
    Kind.FALSE_HINT,
    Kind.REDUCE_ORDER,
)


@dataclass(frozen=True)
class Triage:
    new: tuple[Finding, ...]  # these fail the op
    known: Mapping[Known, Finding]  # the first finding that each `kg.known` covers
    applicable: tuple[Known, ...]  # those whose `when` holds, whether or not their fault showed
    unchecked: str | None
    rejected: bool  # the kernel raised, as `kg.rejects` requires


def required_rejection(op: Op, params: Mapping[str, object]) -> Rejects | None:
    return next((rule for rule in op.rejects if holds(rule.when, params)), None)


def past_known_faults(op: Op, params: Mapping[str, object], platform: Platform) -> Platform:
    """Set `platform` to go on after each known fault that would not stop a GPU."""
    rules = [rule for rule in op.known if holds(rule.when, params)]
    waived = {
        kind: rule.reason for rule in rules for kind in SILENT if rule.covers(Finding(kind, ""))
    }
    return (
        platform.emulating(waived={**platform.emulation.waived, **waived}) if waived else platform
    )


def silent_findings(trial: Trial) -> tuple[Finding, ...]:
    """The findings that would raise no error in a user's own call."""
    loud = {*SHOWN_BY_ANY_GPU, Kind.HANG} - {Kind.SHAPE}
    return tuple(finding for finding in trial.findings if finding.kind not in loud)


def triage(op: Op, trial: Trial) -> Triage:
    params, findings, rejected = trial.sample.case.params, trial.findings, False
    if (
        trial.kernel.called
        and not trial.unchecked
        and (rejection := required_rejection(op, params))
    ):
        error = trial.kernel.error
        ours = isinstance(error, KernelFault | Unsupported)
        rejected = isinstance(error, rejection.error) and not ours
        findings = () if rejected else (_not_rejected(rejection, error),)
    rules = tuple(rule for rule in op.known if holds(rule.when, params))
    known = {}
    for rule in rules:
        if covered := [finding for finding in findings if rule.covers(finding)]:
            known[rule] = covered[0]
    new = [finding for finding in findings if not any(rule.covers(finding) for rule in rules)]
    return Triage(tuple(new), known, rules, trial.unchecked, rejected)


def _not_rejected(rule: Rejects, error: BaseException | None) -> Finding:
    wanted = rule.error if isinstance(rule.error, tuple) else (rule.error,)
    names = " or ".join(error_type.__name__ for error_type in wanted)
    instead = f"raised {describe(error)}" if error else "returned"
    message = f"the kernel must raise {names} for this case, but it {instead}"
    return Finding(Kind.NOT_REJECTED, message)
