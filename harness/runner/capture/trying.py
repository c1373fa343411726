"""Run a draft as it stands on chosen cases, to learn what the op accepts and what that costs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.dispatch.mode import DispatchMode
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import tensors
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import DeclarationError, KernelFault, Unsupported, describe
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.model.tree import is_under
from kernelgauge.runner.capture.draft import Draft
from kernelgauge.runner.check.budget import work_of
from kernelgauge.runner.process import isolation
from kernelgauge.runner.process.modules import as_on_a_gpu
from kernelgauge.runner.trial.fresh_run import fresh_run
from kernelgauge.runner.trial.judgement import Effort
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.run import run_trial
from kernelgauge.runner.trial.sides import Outputs, Side

Params = dict[str, Any]

RAISES: Final = "it raises"
_UNDEFINED: Final = "only the reference gives NaN"


def outcome(failure: Finding) -> str:
    """As a clause, for a remark on why something is pinned."""
    if failure.kind is Kind.EXCEPTION:
        return RAISES
    if failure.kind is Kind.FALLBACK:
        return "it launches no Triton kernel"
    return f"it goes wrong in silence ({failure.kind}), which is a fault if callers may pass them"


class _TooCostly(BaseException):
    """No handler of the user's may swallow it."""


class _Meter(DispatchMode):
    def __init__(self, most: float) -> None:
        super().__init__()
        self._left = most

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._left -= work_of(1, sum(one.numel() for one in tensors(result).values()), 0)
        if self._left < 0:
            raise _TooCostly
        return result


class Trying:
    def __init__(
        self, draft: Draft, platform: Platform, beat: Callable[[], None], call: int | None = None
    ) -> None:
        """It starts from this call, or else from the least."""
        self.draft, self.platform, self._beat = draft, platform, beat
        self.scope: dict[str, Any] = {"__name__": "__main__", "torch": torch}
        self.declare()
        first = self.case_of(min(range(draft.calls), key=draft.size_of) if call is None else call)
        self.seen, self.dtype = dict(first.params), first.dtype
        self.refusing = [self.dtype]  # the dtypes in which a case must be accepted
        self.accepted: list[Params] = []
        self._has_launched = False
        self._first_shapes: dict[str, list[int]] = {}  # of the kernel's results
        self._refusals: dict[str, str | None] = {}

    def other(self, draft: Draft, call: int | None = None) -> "Trying":
        return Trying(draft, self.platform, self._beat, call)

    def value_of(self, code: object) -> Any:
        return eval(str(code), self.scope)

    def case_of(self, call: int) -> Case:
        params = {name: self.value_of(code) for name, code in self.draft.params_of(call).items()}
        return Case(params, getattr(torch, (self.draft.dtypes[call:] or ["float32"])[0]))

    def declare(self) -> None:
        """Call this after a change to the draft."""
        with as_on_a_gpu():
            exec(self.draft.text(), self.scope)
        self.op: Op = self.scope[self.draft.name]

    def refusal(self, params: Params) -> str | None:
        """Why the case is refused, as a clause."""
        return next(filter(None, (self.refusal_in(one, params) for one in self.refusing)), None)

    def refusal_in(self, dtype: torch.dtype, params: Params) -> str | None:
        if (key := repr(case := Case(params, dtype))) not in self._refusals:
            self._refusals[key], who = None, "the builder"
            try:
                sample = self.sample(case)
                who = "the reference"
                expected = self.reference(sample)
                who = "the kernel"
                if actual := self.kernel(case, sample):
                    self._refusals[key] = self._shortfall(actual, expected)
            except (KernelFault, Unsupported):
                pass
            except Exception as error:
                self._refusals[key] = f"{who} raises {describe(error.__cause__ or error)}"
        return self._refusals[key]

    def _shortfall(self, actual: Outputs, expected: Outputs) -> str | None:
        """Refusals that raise nothing: None, NaN, and a slice such as the top 8 of 5.

        A result that is too large is a finding unless its size is a fixed one, or an argument.
        """
        if actual.result is None and expected.result is not None:
            return "the kernel returns None"
        given = tensors(actual.values)
        asked = [one for one in actual.inputs.values() if type(one) is int]
        for name, one in tensors(expected.values).items():
            ours, theirs = list(given.get(name, one).shape), list(one.shape)
            first = self._first_shapes.setdefault(name, ours)
            if ours != theirs and len(ours) == len(theirs) == len(first):
                sizes = zip(ours, theirs, first, strict=True)
                if all(a == b or (a > b and a in (was, *asked)) for a, b, was in sizes):
                    return f"the reference gives only {theirs} of the kernel's {ours}"
            if ours == theirs and (one.isnan() & ~given.get(name, one).isnan()).any():
                return _UNDEFINED
        return None

    def sample(self, case: Case) -> Sample:
        self._beat()
        return build_sample(self.op, case, self.platform.device)

    def kernel(self, case: Case, sample: Sample) -> Outputs | None:
        """None if it has a fault there, which is for the check to find."""
        if isolation.loss_at(key := repr(case)):
            return None
        try:
            with isolation.guard(key):
                [actual], launches = fresh_run(self.op, sample, self.platform)
        except (KernelFault, Unsupported):
            return None
        self._has_launched |= bool(launches)
        return actual

    def reference(self, sample: Sample, mode: DispatchMode | None = None) -> Outputs:
        op = self.op
        [outputs] = Side(
            op, op.reference or op.kernel, sample, self.platform.device, mode, leads=True
        ).run()
        return outputs

    def reference_refusal(self, case: Case) -> str | None:
        """As a clause. The kernel is run only to see whether it shares a NaN."""
        try:
            expected = self.reference(sample := self.sample(case))
            has_nan = any(one.isnan().any() for one in tensors(expected.values).values())
            actual = self.kernel(case, sample) if has_nan else None
        except Exception:
            return RAISES
        return self._shortfall(actual, expected) if actual else None

    def findings(self, case: Case, *, judged: bool = True) -> tuple[Finding, ...]:
        op, launches = self.op if judged else replace(self.op, reference=None), self._has_launched
        try:
            return run_trial(
                op, self.sample(case), self.platform, effort=Effort.HASTY, expects_launch=launches
            ).findings
        except DeclarationError as error:
            return (Finding(Kind.EXCEPTION, str(error)),)

    def plain_cases(self) -> Iterator[Case]:
        return (Case(params, self.dtype) for params in (*self.accepted[:2], self.seen))

    def showing(self, case: Case, argument: str, *, must_pass: bool = True) -> Case:
        """This case, or one with another flag set, where an input is neither None nor broadcast."""

        def elements(one: Case) -> int:
            inputs = tensors(self.sample(one).steps[0])
            return sum(item.numel() for path, item in inputs.items() if is_under(path, argument))

        unset = (name for name, value in case.params.items() if value is False)
        flagged = ({**case.params, name: True} for name in unset)
        allowed = (one for one in flagged if holds(self.op.where, one) and not self.refusal(one))
        cases = (replace(case, params=one) for one in allowed)
        fuller = (one for one in cases if elements(one) > elements(case))
        return next((one for one in fuller if not (must_pass and self.findings(one))), case)

    def costs_more(self, params: Params, most: float) -> bool | None:
        """Whether the reference does more work, at which it is stopped. None if it raises."""
        try:
            self.reference(self.sample(Case(params, self.dtype)), _Meter(most))
        except _TooCostly:
            return True
        except Exception:
            return None
        return False
