"""Run a draft as it stands on chosen cases, to learn what the op accepts and what that costs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.check.cases.budget import work_of
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.errors import DeclarationError, KernelFault, Unsupported, describe
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.model.tree import is_under
from kernelgauge.tools.capture.draft import Draft, Param
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.calls.sides import Side
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.run import run_trial
from kernelgauge.workers import isolation
from kernelgauge.workers.modules import as_on_a_gpu

Params = dict[str, Any]


class _TooCostly(BaseException):
    """It is no `Exception`, so that no handler of the user's swallows it."""


class _Meter(DispatchMode):
    def __init__(self, most: float) -> None:
        super().__init__()
        self._left = most

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._left -= work_of(1, sum(tensor.numel() for tensor in tensors(result).values()), 0)
        if self._left < 0:
            raise _TooCostly
        return result


class Trying:
    def __init__(
        self, draft: Draft, platform: Platform, beat: Callable[[], None], call: int | None = None
    ) -> None:
        """Tries start from the params of this call, or else from those of the smallest call."""
        self.draft, self.platform, self._beat = draft, platform, beat
        self.scope: dict[str, Any] = {"__name__": "__main__", "torch": torch}
        self.declare()
        first = self.case_of(min(range(draft.calls), key=draft.size_of) if call is None else call)
        self.seen, self.dtype = dict(first.params), first.dtype
        self.refusing = [self.dtype]  # the dtypes in which a case must be accepted
        self.accepted: list[Params] = []
        self._refusals: dict[str, str | None] = {}  # by the text of a plain case
        self._taken: list[Params] = []

    def other(self, draft: Draft, call: int | None = None) -> "Trying":
        return Trying(draft, self.platform, self._beat, call)

    def value_of(self, code: object) -> Any:
        return eval(str(code), self.scope)

    def _code_of(self, param: Param, value: Any) -> str:
        codes = (code for code in param.values if self.value_of(code) == value)
        return next(codes, repr(value))

    def case_of(self, call: int) -> Case:
        params = {name: self.value_of(code) for name, code in self.draft.params_of(call).items()}
        return Case(params, getattr(torch, (self.draft.dtypes[call:] or ["float32"])[0]))

    def declare(self) -> None:
        """Call this after a change to the draft."""
        with as_on_a_gpu():
            exec(self.draft.text(), self.scope)
        self.op: Op = self.scope[self.draft.name]

    def refusal(self, params: Params) -> str | None:
        """A refusal is an exception. Say who raises what at these params, or return None."""
        return next(filter(None, (self.refusal_in(dtype, params) for dtype in self.refusing)), None)

    def refusal_in(self, dtype: torch.dtype, params: Params) -> str | None:
        if (key := repr(case := Case(params, dtype))) not in self._refusals:
            self._refusals[key] = self.refusal_of(case)
            if self._refusals[key] is None and dtype == self.dtype:
                self._taken.append(dict(params))
        return self._refusals[key]

    def refusal_of(self, case: Case) -> str | None:
        who = "the builder"
        try:
            sample = self.sample(case)
            who = "the reference"
            self.reference(sample)
            who = "the kernel"
            self.kernel(case, sample)
        except (KernelFault, Unsupported):
            pass
        except Exception as error:
            return f"{who} raises {describe(error.__cause__ or error)}"
        return None

    def taken(self) -> list[Params]:
        """All the params that were tried, and at which nothing raised."""
        return list(self._taken)

    def add_case(self, params: Params) -> None:
        entry = {}
        for name, value in params.items():
            param = self.draft.params[name]
            entry[name] = value if param.is_size else self._code_of(param, value)
        self.draft.cases.append(entry)

    def sample(self, case: Case) -> Sample:
        self._beat()
        return build_sample(self.op, case, self.platform.device)

    def kernel(self, case: Case, sample: Sample) -> Outputs | None:
        """The kernel's outputs, or None if it has a fault here, which the check will report."""
        if isolation.loss_at(key := repr(case)):
            return None
        try:
            with isolation.guard(key):
                [actual], _ = fresh_run(self.op, sample, self.platform)
        except (KernelFault, Unsupported):
            return None
        return actual

    def reference(self, sample: Sample, mode: DispatchMode | None = None) -> Outputs:
        op = self.op
        [outputs] = Side(
            op, op.reference or op.kernel, sample, self.platform.device, mode, draws_upstream=True
        ).run()
        return outputs

    def reference_raises(self, case: Case) -> bool:
        try:
            self.reference(self.sample(case))
        except Exception:
            return True
        return False

    def silent_finding(self, case: Case) -> Finding | None:
        """What the check finds in a case at which nothing raises."""
        try:
            trial = run_trial(self.op, self.sample(case), self.platform, effort=Effort.SURE)
        except DeclarationError:  # The reference cannot run as the oracle.
            return None
        return next(iter(trial.findings), None)

    def plain_cases(self) -> Iterator[Case]:
        return (Case(params, self.dtype) for params in (*self.accepted[:2], self.seen))

    def showing(self, case: Case, argument: str) -> Case:
        """This case, or one with another flag set, so that the input is not None or broadcast."""

        def elements(candidate: Case) -> int:
            inputs = tensors(self.sample(candidate).steps[0])
            return sum(item.numel() for path, item in inputs.items() if is_under(path, argument))

        unset = (name for name, value in case.params.items() if value is False)
        flagged = ({**case.params, name: True} for name in unset)
        allowed = (
            params
            for params in flagged
            if holds(self.op.where, params) and not self.refusal(params)
        )
        cases = (replace(case, params=params) for params in allowed)
        fuller = (other for other in cases if elements(other) > elements(case))
        return next(fuller, case)

    def costs_more(self, params: Params, most: float) -> bool | None:
        """Whether the reference does more than `most` work. None if it raises before that."""
        try:
            self.reference(self.sample(Case(params, self.dtype)), _Meter(most))
        except _TooCostly:
            return True
        except Exception:
            return None
        return False
