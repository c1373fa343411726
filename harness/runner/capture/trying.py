"""Run a draft as it stands on chosen cases, to learn what the op accepts and what that costs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.dispatch.mode import DispatchMode
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.copies import tensors
from kernelgauge.model.case import Case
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
from kernelgauge.runner.trial.sides import Side

Params = dict[str, Any]


def outcome(failure: Finding) -> str:
    """As a clause, for a remark on why something is pinned."""
    if failure.kind is Kind.EXCEPTION:
        return "it raises"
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
    def __init__(self, draft: Draft, platform: Platform, beat: Callable[[], None]) -> None:
        self.draft, self.platform, self._beat = draft, platform, beat
        self.scope: dict[str, Any] = {"__name__": "__main__", "torch": torch}
        self.declare()
        sizes = [one for one in draft.params.values() if one.is_size]
        least = min(range(draft.calls), key=lambda at: sum(one.in_call(at) for one in sizes))
        self.seen = {
            name: eval(str(code), self.scope) for name, code in draft.params_of(least).items()
        }
        self.dtype = getattr(torch, draft.dtypes[least] if draft.dtypes else "float32")
        self.accepted: list[Params] = []
        self._has_launched = False
        self._refusals: dict[str, str | None] = {}

    def other(self, draft: Draft) -> "Trying":
        return Trying(draft, self.platform, self._beat)

    def declare(self) -> None:
        """Call this after a change to the draft."""
        with as_on_a_gpu():
            exec(self.draft.text(), self.scope)
        self.op: Op = self.scope[self.draft.name]

    def refusal(self, params: Params) -> str | None:
        """Why the case is refused, as a clause."""
        if (key := repr(params)) not in self._refusals:
            self._beat()
            op, platform, who = self.op, self.platform, "the builder"
            self._refusals[key] = None
            try:
                sample = build_sample(op, Case(params, self.dtype), platform.device)
                who = "the reference"
                Side(op, op.reference or op.kernel, sample, platform.device, leads=True).run()
                who = "the kernel"
                if not isolation.loss_at(key):
                    with isolation.guard(key):
                        self._has_launched |= bool(fresh_run(op, sample, platform)[1])
            except (KernelFault, Unsupported):
                pass
            except Exception as error:
                self._refusals[key] = f"{who} raises {describe(error.__cause__ or error)}"
        return self._refusals[key]

    def findings(self, case: Case, *, judged: bool = True) -> tuple[Finding, ...]:
        self._beat()
        op, platform = self.op if judged else replace(self.op, reference=None), self.platform
        try:
            sample = build_sample(op, case, platform.device)
            return run_trial(
                op, sample, platform, effort=Effort.HASTY, expects_launch=self._has_launched
            ).findings
        except DeclarationError as error:
            return (Finding(Kind.EXCEPTION, str(error)),)

    def plain_cases(self) -> Iterator[Case]:
        return (Case(params, self.dtype) for params in (*self.accepted[:2], self.seen))

    def showing(self, case: Case, argument: str, *, must_pass: bool = True) -> Case:
        """This case, or one with another flag set, where an input is neither None nor broadcast."""

        def elements(one: Case) -> int:
            inputs = tensors(build_sample(self.op, one, self.platform.device).steps[0])
            return sum(item.numel() for path, item in inputs.items() if is_under(path, argument))

        unset = (name for name, value in case.params.items() if value is False)
        flagged = ({**case.params, name: True} for name in unset)
        allowed = (one for one in flagged if holds(self.op.where, one) and not self.refusal(one))
        cases = (replace(case, params=one) for one in allowed)
        fuller = (one for one in cases if elements(one) > elements(case))
        return next((one for one in fuller if not (must_pass and self.findings(one))), case)

    def costs_more(self, params: Params, most: float) -> bool | None:
        """Whether the reference does more work, at which it is stopped. None if it raises."""
        self._beat()
        op, device = self.op, self.platform.device
        try:
            sample = build_sample(op, Case(params, self.dtype), device)
            Side(op, op.reference or op.kernel, sample, device, _Meter(most), leads=True).run()
        except _TooCostly:
            return True
        except Exception:
            return None
        return False
