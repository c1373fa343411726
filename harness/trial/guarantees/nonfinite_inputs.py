"""The op agrees with its reference where inputs hold `-inf`, `inf` or NaN.

An op that does not declare this is held to less, since it gets a warning that it did not ask for:
only a plain error counts, and no difference that another right order of operations could make.
"""

import itertools
from dataclasses import replace
from functools import cached_property
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.bridge.torch.dispatch.operators import flat, operator
from kernelgauge.generate import values
from kernelgauge.generate.copies import private_copy, tensors
from kernelgauge.generate.schedule import SPECS
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.judge.outputs import Outputs, numbers_of
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.guarantees.probe import Probe
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import silent_findings

BREACH: Final = "On inputs that are not all finite"
_KINDS: Final = (values.MINUS_INFINITY, values.NAN, values.MINUS_INFINITY, values.INFINITY)
_IN_PLACE_OF_NAN: Final = (-40.0, -1.5, 2.5, 40.0)


def vary(op: Op, case: Case, index: int) -> Case:
    """The first three tensors get values that are not finite in turn, and then all do."""
    turn, kind = divmod(index, len(_KINDS))
    specs = [*case.specs] if len(case.specs) > 1 else [PLAIN] * SPECS
    kinds = (_KINDS[kind] if at == turn or turn > 2 else PLAIN.values for at in range(len(specs)))
    return replace(
        case,
        specs=tuple(replace(spec, values=name) for spec, name in zip(specs, kinds, strict=True)),
    )


def _counts(finding: Finding, trial: Trial) -> bool:
    """Autograd's own formulas spread NaN by `0 * inf`, which a kernel need not copy."""
    comparison = trial.outputs.mismatches.get(finding)
    if finding.kind is not Kind.GRADIENT or comparison is None:
        return True
    return bool(comparison.expected[comparison.wrong].isfinite().any())


class _UndefinedIntegers(DispatchMode):
    """Notices integers that are made of a float which is not finite, and so are arbitrary.

    That is so for a cast. It is so for an index too, if the NaN is one of the reference's making.
    """

    def __init__(self, is_given_nan: bool) -> None:
        super().__init__()
        self._is_given_nan, self.found = is_given_nan, False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        dtypes = {tensor.dtype for tensor in flat([result])}
        if isinstance(op, torch._ops.OpOverload) and dtypes - {*WIDER, torch.bool}:
            for source in _floats(args):
                if operator(op).name in ("_to_copy", "copy"):
                    self.found |= not source.isfinite().all()
                elif not self._is_given_nan:
                    self.found |= bool(source.isnan().any())
        return result


def _floats(tree: Any) -> list[torch.Tensor]:
    found = tensors(tree).values()
    return [each.detach() for each in found if each.dtype in WIDER and each.layout == torch.strided]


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
    def _is_given_nan(self) -> bool:
        return any(tensor.isnan().any() for tensor in _floats(self._probe.sample.steps[0]))

    @cached_property
    def _as_given(self) -> tuple[Outputs, bool]:
        """The reference's forward pass, and whether any of its integers is arbitrary."""
        integers = _UndefinedIntegers(self._is_given_nan)
        [outputs] = self._reference(self._probe.sample.steps[0], integers)
        return outputs, integers.found

    @cached_property
    def _without_nan(self) -> list[list[Outputs]]:
        """The reference's forward pass with each of a few numbers in the place of NaN."""
        runs = []
        for number in _IN_PLACE_OF_NAN:
            inputs = private_copy(self._probe.sample.steps[0])
            for tensor in _floats(inputs):
                if tensor.isnan().any():
                    tensor.masked_fill_(tensor.isnan(), number)
            runs.append(self._reference(inputs))
        return runs

    def _depends_on_nan(self, comparison: Comparison) -> torch.Tensor:
        """The elements that an input's NaN really feeds, and not only through `0 * NaN`."""
        depends = torch.zeros_like(comparison.wrong)
        runs = self._without_nan if self._is_given_nan else []
        results = [numbers_of(run, 1, comparison.name, comparison.expected) for run in runs]
        for first, second in itertools.pairwise(results):
            if first is not None and second is not None:
                depends |= first.isfinite() & second.isfinite() & (first != second)
        return depends

    def among(self, finding: Finding, comparison: Comparison) -> torch.Tensor:
        outputs, has_arbitrary_integers = self._as_given
        should_be_finite, is_finite = comparison.expected.isfinite(), comparison.actual.isfinite()
        if has_arbitrary_integers:
            return torch.zeros_like(comparison.wrong)
        if finding.kind is Kind.GRADIENT:
            # A step is lost anyway if it is given NaN, or if its results are not finite.
            is_lost = not all(each.isfinite().all() for each in _floats(outputs.values))
            return comparison.wrong & should_be_finite & (not (is_lost or self._is_given_nan))
        depends = self._depends_on_nan(comparison)
        is_swallowed = is_finite & (comparison.expected.isinf() | depends)
        is_spread = ~is_finite & should_be_finite & ~depends
        return comparison.wrong & ((is_finite & should_be_finite) | is_swallowed | is_spread)


def _plainly_wrong(probe: Probe, trial: Trial) -> Trial | None:
    """None if the kernel refuses the inputs."""
    errors, findings, mismatches = _PlainErrors(probe), [], {}
    for finding in silent_findings(trial):
        if (comparison := trial.outputs.mismatches.get(finding)) is not None:
            if not (counted := errors.among(finding, comparison)).any():
                continue
            mismatches[finding] = replace(
                comparison, ratio=comparison.ratio.masked_fill(~counted, 0)
            )
        # A property is written for the declared inputs.
        if finding.kind is not Kind.PROPERTY:
            findings.append(finding)
    if not findings and trial.kernel.error is not None:
        return None
    outputs = replace(trial.outputs, mismatches=mismatches)
    return replace(trial, findings=tuple(findings), outputs=outputs)


def test(probe: Probe) -> Trial | None:
    if probe.has_finite_inputs:
        return None
    try:
        trial = probe.judged()
    except DeclarationError:  # the reference refuses them
        return None
    if Guarantee.NONFINITE_INPUTS not in probe.op.guarantees and not trial.unchecked:
        return _plainly_wrong(probe, trial)
    findings = [finding for finding in trial.findings if _counts(finding, trial)]
    return replace(trial, findings=tuple(findings))
