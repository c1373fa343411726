"""Try a draft, and narrow it to what the op accepts. Each narrowing is marked in the file.

A size is narrowed only where the kernel or the reference raises. A wrong value or a stray access at
a size that was never seen is what the declaration is for.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.generate.build import build_sample, build_workload
from kernelgauge.generate.copies import same_bits, tensors
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.schedule import Schedule
from kernelgauge.model.case import PLAIN, Case, TensorSpec
from kernelgauge.model.errors import DeclarationError, KernelFault, Unsupported, describe
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import holds
from kernelgauge.model.tree import is_under
from kernelgauge.runner.capture.draft import Draft, Made
from kernelgauge.runner.capture.extents import MOST_ELEMENTS, narrower
from kernelgauge.runner.process import isolation
from kernelgauge.runner.process.modules import as_on_a_gpu
from kernelgauge.runner.trial.fresh_run import fresh_run
from kernelgauge.runner.trial.judgement import Effort
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.run import run_trial
from kernelgauge.runner.trial.sides import Side

_PROBES: Final = 24  # cases in a row that must be accepted
_MOST_NARROWINGS: Final = 30
_LONG_CASES: Final = 2
_QUOTED: Final = 70  # characters of an error

Params = dict[str, Any]


class Refiner:
    def __init__(self, draft: Draft, platform: Platform, beat: Callable[[], None]) -> None:
        self._draft, self._platform, self._beat = draft, platform, beat
        self._scope: dict[str, Any] = {"__name__": "__main__", "torch": torch}
        self._op = self._declared()
        sizes = [one for one in draft.params.values() if one.is_size]
        least = min(range(draft.calls), key=lambda at: sum(one.in_call(at) for one in sizes))
        self._seen = {
            name: eval(str(code), self._scope) for name, code in draft.params_of(least).items()
        }
        self._dtype = getattr(torch, draft.dtypes[least] if draft.dtypes else "float32")
        self._accepted: list[Params] = []
        self._refusals: dict[str, str | None] = {}

    def _declared(self) -> Op:
        with as_on_a_gpu():
            exec(self._draft.text(), self._scope)
        return self._scope[self._draft.name]

    def run(self) -> None:
        with self._platform.host(self._op):
            if self._draft.edits:
                return
            if why := self._refusal(self._seen):
                self._draft.edits.append(f"with the sizes of a call that was seen, {why}")
                return
            self._narrow_params()
            self._add_long_cases()
            self._settle_writes()
            self._free_layouts()

    def _refusal(self, params: Params) -> str | None:
        """Why the case is refused, as a clause."""
        if (key := repr(params)) not in self._refusals:
            self._beat()
            op, platform, who = self._op, self._platform, "the builder"
            self._refusals[key] = None
            try:
                sample = build_sample(op, Case(params, self._dtype), platform.device)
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

    def _blamed(self, params: Params) -> tuple[str, str]:
        """Go from a call that was seen to a refused case, a param at a time, the largest first."""

        def size(name: str) -> int:
            return self._seen[name] if self._draft.params[name].is_size else 0

        now = dict(self._seen)
        for name in sorted(params, key=size, reverse=True):
            now[name] = params[name]
            if holds(self._op.where, now) and (why := self._refusal(now)):
                break
        return name, why or ""

    def _narrow_params(self) -> None:
        draft = self._draft
        for _ in range(_MOST_NARROWINGS):
            self._op = self._declared()
            cases = [
                one.params for one in itertools.islice(Schedule(self._op, self._dtype, 0), _PROBES)
            ]
            self._accepted = list(
                map(dict, itertools.takewhile(lambda one: not self._refusal(dict(one)), cases))
            )
            if len(self._accepted) == len(cases):
                return
            refused = dict(cases[len(self._accepted)])
            name, why = self._blamed(refused)
            param, said = draft.params[name], " ".join(why.split())[:_QUOTED]
            listed = [
                one.name for one in draft.params.values() if one.size is None and one.values[1:]
            ]
            if param.size:
                param.size = narrower(param, refused[name])
                param.remark = (
                    f"{'Narrowed' if param.size else 'Pinned'}: at {refused[name]}, {said}"
                )
            elif len(listed) > 1 and draft.tied != listed:
                draft.tied = listed
                draft.remarks["where="] = [f"Pinned to the combinations seen: with others, {said}"]
            else:  # a choice that the other sizes do not suit
                sizes = [
                    one
                    for one in draft.params.values()
                    if one.size and refused[one.name] != self._seen[one.name]
                ]
                cures = (
                    one
                    for one in sizes
                    if not self._refusal(refused | {one.name: self._seen[one.name]})
                )
                for one in list(itertools.islice(cures, 1)) or sizes:
                    one.size = narrower(one, refused[one.name])
                    one.remark = f"Narrowed: with {name}={refused[name]!r}, {said}"
                if not sizes:
                    return

    def _add_long_cases(self) -> None:
        """For a size whose range had to end below what was seen: one case a step beyond that."""
        draft, small = self._draft, (self._accepted or [self._seen])[0]
        short = [
            one for one in draft.params.values() if one.size and one.size.high <= one.values[-1]
        ]
        for param in sorted(short, key=lambda one: one.values[-1], reverse=True)[:_LONG_CASES]:
            assert param.size is not None
            case = small | {param.name: param.values[-1] + param.size.multiple_of}
            if (
                holds(self._op.where, case)
                and self._elements(case) <= 4 * MOST_ELEMENTS
                and not self._refusal(case)
            ):
                draft.cases.append({name: self._code(name, value) for name, value in case.items()})

    def _code(self, name: str, value: Any) -> Any:
        param = self._draft.params[name]
        return (
            value
            if param.is_size
            else next(one for one in param.values if eval(one, self._scope) == value)
        )

    def _elements(self, params: Params) -> int:
        inputs = build_workload(self._op, params, self._dtype, "meta")
        return max((one.numel() for one in tensors(inputs).values()), default=0)

    def _findings(self, case: Case) -> tuple[Finding, ...]:
        self._beat()
        op, platform = self._op, self._platform
        try:
            sample = build_sample(op, case, platform.device)
            return run_trial(op, sample, platform, effort=Effort.HASTY).findings
        except DeclarationError as error:
            return (Finding(Kind.EXCEPTION, str(error)),)

    def _plain_cases(self) -> Iterator[Case]:
        return (Case(params, self._dtype) for params in (*self._accepted[:2], self._seen))

    def _settle_writes(self) -> None:
        """What only the kernel writes to is scratch, since there is nothing to compare it with."""
        draft, op, device = self._draft, self._op, self._platform.device
        sample = build_sample(op, case := next(self._plain_cases()), device)
        [outputs] = Side(op, op.reference or op.kernel, sample, device, leads=True).run()
        before, after = tensors(sample.steps[0]), tensors(outputs.inputs)
        written = [
            path for path in before if not same_bits(before[path], after.get(path, before[path]))
        ]
        scratch = [n for n in draft.mutates if not any(is_under(path, n) for path in written)]
        if outputs.result is None:  # all that it gives is in its inputs
            scratch = []
        draft.mutates = [name for name in draft.mutates if name not in scratch]
        draft.clobbers = list(map(repr, scratch))
        self._op = self._declared()
        for tried in (case, replace(case, params=self._seen)):
            found = [one for one in self._findings(tried) if one.kind is Kind.INPUT_MODIFIED]
            # Calls are watched only while they run forward.
            for finding in found if any(one.requires_grad for one in before.values()) else ():
                owners = [repr(name) for name in draft.inputs if is_under(finding.subject, name)]
                is_upstream = "upstream" in finding.message
                draft.clobbers += ["kg.UPSTREAM"] if is_upstream else owners
        draft.clobbers = list(dict.fromkeys(draft.clobbers))
        if draft.clobbers:
            draft.remark(
                "clobbers=",
                "The kernel overwrites these and the reference does not. Is that meant?",
            )

    def _fails_with(self, case: Case, field: str) -> Finding | None:
        self._op = self._declared()
        for layout in (one for one in LAYOUTS if one != PLAIN.layout):
            change: dict[str, Any] = {field: (TensorSpec(layout=layout),)}
            if found := self._findings(replace(case, **change)):
                return found[0]
        return None

    def _free_layouts(self) -> None:
        """Each tensor gets every layout that the op is right in, and all that it was seen in."""
        draft = self._draft
        made = [part for parts in draft.inputs.values() for part in parts if isinstance(part, Made)]
        self._op = self._declared()
        case = next((one for one in self._plain_cases() if not self._findings(one)), None)
        allowed = {}
        for tensor in made:
            failure = None
            for layouts in ("False", '"rows"', "True") if case else (tensor.seen_as,):
                tensor.contiguous = layouts
                if case is None or tensor.contiguous == tensor.seen_as:
                    break
                if (found := self._fails_with(case, "specs")) is None:
                    break
                failure = failure or found
            allowed[tensor.path], tensor.contiguous = tensor.contiguous, "True"
            if failure:
                said = (
                    f"Pinned to its layout: with other strides there is a finding ({failure.kind})."
                )
                draft.remark(tensor.path.partition("[")[0], said)
        if case and any("grad=True" in one.arguments for one in made):
            if failure := self._fails_with(case, "upstream"):
                draft.contiguous_upstream = True
                said = (
                    f"Pinned: with a strided upstream gradient there is a finding ({failure.kind})."
                )
                draft.remark("contiguous_upstream=", said)
        for tensor in made:
            tensor.contiguous = allowed[tensor.path]
