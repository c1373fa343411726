"""The op agrees with its reference where inputs hold `-inf`, `inf` or NaN."""

from dataclasses import replace
from typing import Final

from kernelgauge.generate import values
from kernelgauge.generate.schedule import SPECS
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.runner.trial.guarantees.probe import Probe
from kernelgauge.runner.trial.records import Trial

BREACH: Final = "On inputs that are not all finite"
_KINDS: Final = (values.MINUS_INFINITY, values.NAN, values.MINUS_INFINITY, values.INFINITY)


def vary(op: Op, case: Case, index: int) -> Case:
    """Each of the first three tensors has them in turn, and then all."""
    turn, kind = divmod(index, len(_KINDS))
    specs = [*case.specs] if len(case.specs) > 1 else [PLAIN] * SPECS
    kinds = (_KINDS[kind] if at == turn or turn > 2 else PLAIN.values for at in range(len(specs)))
    return replace(
        case, specs=tuple(replace(one, values=k) for one, k in zip(specs, kinds, strict=True))
    )


def _counts(finding: Finding, trial: Trial) -> bool:
    """Autograd's own formulas spread NaN by `0 * inf`, which a kernel need not copy."""
    seen = trial.mismatches.get(finding)
    if finding.kind is not Kind.GRADIENT or seen is None:
        return True
    return bool(seen.expected[seen.wrong].isfinite().any())


def test(probe: Probe) -> Trial | None:
    if probe.has_finite_inputs:
        return None
    try:
        trial = probe.judged()
    except DeclarationError:  # the reference refuses them
        return None
    return replace(trial, findings=tuple(one for one in trial.findings if _counts(one, trial)))
