"""Run a kernel that is not wholly emulated again, and learn why its bits differ.

A repeat has other values in its guard bands. So if its outputs differ, either the kernel reads
outside a tensor, or it varies from run to run.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from kernelgauge.bridge import Fill
from kernelgauge.generate.copies import first_difference, tensors
from kernelgauge.model.case import Sample
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.bands import Bands, Fills, all_with
from kernelgauge.trial.calls.kernel_run import KernelRun
from kernelgauge.trial.calls.lost_context import is_context_lost, stops_the_trial
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import RepeatOutcome, Trial
from kernelgauge.trial.triage import triage

Values = Sequence[Mapping[str, Any]]  # the outputs of each step

# Which of two fills each run gets. A kernel that merely varies follows this once in a billion
# times, and one that counts its calls never does, since it has no period.
_ORDER: Final = "01101001100101101001011001101001"
_MOST_SUSPECTS: Final = 64


def _further_fills(sample: Sample, platform: Platform) -> list[Fill]:
    """The fill of each repeat. A run costs more on a CPU, so each case there gets only one."""
    both, seed = [Fill.HIGH, Fill.LOW], sample.case.seed
    return both if platform.is_hardware or not seed else [both[seed % 2]]


def difference(ours: Values, theirs: Values) -> str | None:
    """The first output whose bits differ, in the steps that both have."""
    pairs = zip(ours, theirs, strict=False)
    return next(filter(None, (first_difference(tensors(a), tensors(b)) for a, b in pairs)), None)


def _only_at(number: int, fills: tuple[Fill, Fill]) -> Fills:
    """The second fill for the tensor of that number, and the first for all others."""
    return lambda at: fills[1] if at == number else fills[0]


@dataclass(frozen=True)
class Repeats:
    op: Op
    sample: Sample
    platform: Platform
    key: str

    def run(self, fills: Fills | None) -> KernelRun:
        return KernelRun(self.op, self.sample, self.platform, self.key, fills)

    def _values(self, fills: Fills) -> Values:
        kernel = self.run(fills)
        with kernel.recording():
            return [outputs.values for _, outputs in kernel.calls()] or [{}]

    def _raises(self, fills: Fills | None) -> bool:
        kernel = self.run(fills)
        with kernel.recording():
            for _ in kernel.calls():
                pass
        if kernel.error is not None and stops_the_trial(kernel.error, self.platform.device):
            raise kernel.error
        return kernel.error is not None

    def is_stopped_by_bands(self) -> bool:
        """Whether the kernel raises only with guard bands, as it does if it resizes a storage."""
        if is_context_lost(self.platform.device):
            return False
        return not self._raises(None) and self._raises(all_with(Fill.NAN))

    def stray_read(self, bands: Bands, fills: tuple[Fill, Fill]) -> Iterator[Finding]:
        """A finding if the outputs depend on what the bands hold, and on nothing else.

        `bands` are those of an earlier run, and tell which tensors get any.
        """
        names = bands.names
        if not names:
            return
        seen: dict[str, Values] = {}
        for which in _ORDER:
            values = self._values(all_with(fills[int(which)]))
            if difference(seen.setdefault(which, values), values):
                return
            if len(seen) == 2 and not difference(*seen.values()):
                return
        culprit = "a tensor"
        for number, name in itertools.islice(enumerate(names), _MOST_SUSPECTS):
            if difference(seen["0"], self._values(_only_at(number, fills))):
                culprit = name
                break
        output = difference(*seen.values())
        message = f"the kernel reads outside {culprit}: {output} changes with what lies beside it"
        yield Finding(Kind.OUT_OF_BOUNDS, message, bands.subject_of(culprit))


def _in_a_repeat(finding: Finding) -> Finding:
    said = "The result varies from run to run: the first run on the same inputs was right."
    return replace(finding, message=f"{finding.message.rstrip('.')}. {said}")


def with_stray_read(trial: Trial, found: Iterable[Finding]) -> Trial:
    if not (strays := tuple(found)):
        return trial
    outcome = RepeatOutcome(found_stray_read=True)
    return replace(trial, findings=(*strays, *trial.findings), repeats=outcome)


def repeated(op: Op, first: Trial, repeats: Repeats, checker: Callable[..., Trial]) -> Trial:
    """Repeat a run that has passed.

    Different bits are a finding if they are wrong or come from a stray read, or if the op is
    declared deterministic.
    """
    for fill in _further_fills(first.sample, repeats.platform):
        again = checker(kernel := repeats.run(all_with(fill)), first.outputs.values)
        if again.kernel.crashed or again.out_of_memory:
            return again
        name = difference(first.outputs.values, again.outputs.values)
        if not (name or again.kernel.error):
            continue
        if strays := tuple(repeats.stray_read(kernel.bands, (Fill.NAN, fill))):
            return with_stray_read(again, strays)
        if again.kernel.error or triage(op, again).new:
            findings = {finding: _in_a_repeat(finding) for finding in again.findings}
            return replace(again.with_findings(findings), repeats=RepeatOutcome(varies=True))
        first = replace(first, repeats=RepeatOutcome(varies=True))
        if (promise := Guarantee.DETERMINISTIC) in op.guarantees:
            message = f"{promise} does not hold. In a second run, {name} is not bitwise equal"
            breach = Finding(Kind.GUARANTEE, message, str(promise))
            return replace(first, findings=(*first.findings, breach))
    return first
