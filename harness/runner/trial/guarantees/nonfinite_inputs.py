"""The op agrees with its reference where inputs hold `-inf`, `inf` or NaN.

An op that does not declare this is held to less, since it gets a warning that it did not ask for:
only a plain error counts, and no difference that another right order of operations could make.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, Final

import torch

from kernelgauge.dispatch.mode import DispatchMode
from kernelgauge.dispatch.operators import flat, operator
from kernelgauge.generate import values
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.generate.schedule import SPECS
from kernelgauge.judge.compare import Comparison
from kernelgauge.judge.shadows import WIDER
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.runner.trial.guarantees.probe import Probe
from kernelgauge.runner.trial.records import Trial
from kernelgauge.runner.trial.sides import Outputs, Side, numbers_of
from kernelgauge.runner.trial.triage import silent_findings

BREACH: Final = "On inputs that are not all finite"
_KINDS: Final = (values.MINUS_INFINITY, values.NAN, values.MINUS_INFINITY, values.INFINITY)
_IN_PLACE_OF_NAN: Final = (-1.5, 2.5)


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


class _UndefinedCasts(DispatchMode):
    """Notices a NaN or an infinity that is cast to a type which has none."""

    seen = False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(op, torch._ops.OpOverload) and operator(op).name in ("_to_copy", "copy"):
            source = flat(args)[-1]
            if source.dtype in WIDER and result.dtype not in WIDER and result.dtype != torch.bool:
                self.seen |= not source.isfinite().all()
        return result


class _PlainErrors:
    """Picks the wrong elements that no right kernel could have."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def _reference(self, inputs: dict[str, Any], mode: DispatchMode | None = None) -> list[Outputs]:
        probe = self._probe
        assert probe.op.reference is not None
        sample = replace(probe.sample, steps=[inputs], upstream={})
        return Side(probe.op, probe.op.reference, sample, probe.platform.device, mode).run()

    @cached_property
    def _as_given(self) -> tuple[Outputs, bool]:
        """The reference's forward pass, and whether it makes a cast whose result is undefined."""
        casts = _UndefinedCasts()
        [outputs] = self._reference(self._probe.sample.steps[0], casts)
        return outputs, casts.seen

    @cached_property
    def _without_nan(self) -> list[list[Outputs]]:
        """The reference's forward pass with each of two numbers in the place of NaN."""
        runs = []
        for number in _IN_PLACE_OF_NAN:
            inputs = private_copy(self._probe.sample.steps[0])
            for tensor in tensors(inputs).values():
                if (
                    tensor.dtype in WIDER
                    and tensor.layout == torch.strided
                    and tensor.isnan().any()
                ):
                    tensor.detach().masked_fill_(tensor.isnan(), number)
            runs.append(self._reference(inputs))
        return runs

    def _owed_nan(self, seen: Comparison) -> torch.Tensor:
        """Where a result depends on an input that is NaN, and is no `0 * NaN` or `inf - inf`."""
        first, second = (numbers_of(run, 1, seen.name, seen.expected) for run in self._without_nan)
        if first is None or second is None:
            return torch.zeros_like(seen.wrong)
        return first.isfinite() & second.isfinite() & (first != second)

    def in_(self, finding: Finding, seen: Comparison) -> torch.Tensor:
        outputs, has_undefined_casts = self._as_given
        if has_undefined_casts:
            return torch.zeros_like(seen.wrong)
        is_finite = seen.expected.isfinite()
        if finding.kind is Kind.GRADIENT:  # A step whose results are not finite is lost anyway.
            results = [each for each in tensors(outputs.values).values() if each.dtype in WIDER]
            return seen.wrong & is_finite & all(each.isfinite().all() for each in results)
        is_swallowed = seen.wrong & ~is_finite & seen.actual.isfinite()
        if (is_swallowed & seen.expected.isnan()).any():
            is_swallowed &= seen.expected.isinf() | self._owed_nan(seen)
        return seen.wrong & is_finite | is_swallowed


def _plainly_wrong(probe: Probe, trial: Trial) -> Trial | None:
    """None if the kernel refuses the inputs."""
    errors, findings, mismatches = _PlainErrors(probe), [], {}
    for finding in silent_findings(trial):
        if (seen := trial.mismatches.get(finding)) is not None:
            if not (counted := errors.in_(finding, seen)).any():
                continue
            mismatches[finding] = replace(seen, ratio=seen.ratio.masked_fill(~counted, 0))
        # A property is written for the declared inputs.
        if finding.kind is not Kind.PROPERTY:
            findings.append(finding)
    if not findings and trial.error is not None:
        return None
    return replace(trial, findings=tuple(findings), mismatches=mismatches)


def test(probe: Probe) -> Trial | None:
    if probe.has_finite_inputs:
        return None
    try:
        trial = probe.judged()
    except DeclarationError:  # the reference refuses them
        return None
    if Guarantee.NONFINITE_INPUTS not in probe.op.guarantees and not trial.unchecked:
        return _plainly_wrong(probe, trial)
    return replace(trial, findings=tuple(one for one in trial.findings if _counts(one, trial)))
