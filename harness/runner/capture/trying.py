"""Run a draft as it stands on chosen cases, to learn what the op accepts and what that costs."""

from collections.abc import Callable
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
                        fresh_run(op, sample, platform)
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
            return run_trial(op, sample, platform, effort=Effort.HASTY).findings
        except DeclarationError as error:
            return (Finding(Kind.EXCEPTION, str(error)),)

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
