"""Judge the values at one workload, in full or in slices, under every autotune config."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

from kernelgauge import bridge
from kernelgauge.generate.schedule import DEEP_PRODUCTS
from kernelgauge.generate.values import FAN_IN_SCALED
from kernelgauge.judge.evidence import Evidence, Planted
from kernelgauge.judge.judgement import Effort
from kernelgauge.measure.costs.code_run import launch_names
from kernelgauge.model.case import PLAIN, Case, Sample, TensorSpec
from kernelgauge.model.errors import DeclarationError, Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op, OpRef
from kernelgauge.model.status import SlicedWorkload
from kernelgauge.trial.calls.card_sharing import taking_turns
from kernelgauge.trial.calls.kernel_run import unchecked_for
from kernelgauge.trial.calls.lost_context import guarded_sample
from kernelgauge.trial.calls.repeats import difference
from kernelgauge.trial.ledger import Ledger, label_of
from kernelgauge.trial.obligations import Claim, left_open, listed
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial
from kernelgauge.trial.run import run_trial
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.cap import GIB, Cap
from kernelgauge.trial.workloads.own_process import last_answer
from kernelgauge.trial.workloads.plan import Part, Request, WorkloadPlan, plans
from kernelgauge.trial.workloads.slices import Sizes, Slicer
from kernelgauge.workers import device_lock, isolation, memory

_PATIENCE_S: Final = 600.0
_LEAST_LIMIT: Final = GIB  # libraries that a first call loads need memory too
# A slice that the op refuses, or on which a planted error passes, gets larger other sizes.
_GROWTH: Final = 4
_MOST_GROWTH: Final = 64
_MOST_PLANS: Final = 32
_MOST_STEPS: Final = 2  # a state often starts as zeros, so the first step cannot show it misread


@dataclass
class _Outcome:
    """What came of one part of the plan."""

    left_open: list[str] = field(default_factory=list)
    has_gaps: bool = False  # some of that is a trial which could not be run
    is_too_large: bool = False
    was_stopped: bool = False  # by a known fault, before it could make all its launches
    launches: set[str] = field(default_factory=set)


class WorkloadValues:
    """Judges an op's first two steps at one workload, on normal values."""

    def __init__(
        self,
        ledger: Ledger,
        ref: OpRef | None,
        case: Case,
        platform: Platform,
        cap_gib: float | None,
        planned_as: Op | None = None,
    ) -> None:
        """`ledger` has the op's small cases, and is told what is left open at the workload.

        A baseline is `planned_as` the op that it stands in for, and its own code is not traced.
        """
        self._planned = planned_as or ledger.op
        self._traces = planned_as in (None, ledger.op)
        self._ledger, self._ref, self.case, self._platform = ledger, ref, case, platform
        self._op = op = replace(ledger.op, steps=min(ledger.op.steps, _MOST_STEPS))
        self._slicer = Slicer(op, case.params)
        is_emulated = bridge.EngineKind.EMULATOR in ledger.engines
        cap = Cap.on(platform, cap_gib, is_emulated=is_emulated)
        self._cap = cap.within_free_memory(platform.device)
        self._outcomes: dict[Sizes, _Outcome] = {}
        self.sliced: SlicedWorkload | None = None  # set in the end, unless it was judged in full

    def trials(self) -> Iterator[Trial]:
        """Call this inside `platform.host(op)`. The ledger is told once all have been taken."""
        index = next(at for at, w in enumerate(self._op.workloads) if w.params is self.case.params)
        request = Request(index, self.case.dtype, self._op.steps, self._cap, self._traces)
        for _ in range(_MOST_PLANS):
            plan = self._plan(request)
            revised = request
            for part in plan.parts:
                if part.sizes not in self._outcomes:
                    with self._room_for(part):
                        yield from self._judge(part)
                revised = self._revised(revised, part)
            if revised == request:
                break
            request = revised
        label, reasons = label_of(self.case), self._left_open(plan)
        self._ledger.workloads.setdefault(label, []).extend(reasons)
        if reasons and not self._not_run(plan):
            self._ledger.blunt_workloads.add(label)
        if plan.parts and plan.parts[0].sizes != self._slicer.whole:
            self.sliced = self._described(plan)

    def _plan(self, request: Request) -> WorkloadPlan:
        if not self._cap.most_bytes:
            return WorkloadPlan(obstacles=("the memory cap is 0",))
        plan = last_answer(plans, self._planned, self._ref, request)
        if isinstance(plan, isolation.Lost):
            return WorkloadPlan(obstacles=(f"its size could not be worked out: {plan.message}",))
        return plan

    def _revised(self, request: Request, part: Part) -> Request:
        outcome = self._outcomes[part.sizes]
        if outcome.is_too_large:
            return replace(request, too_large=request.too_large | {part.sizes})
        if outcome.left_open and part.focus is not None:
            growth = request.growth.get(part.focus, 1) * _GROWTH
            if growth <= _MOST_GROWTH:
                return replace(request, growth={**request.growth, part.focus: growth})
        return request

    def _room_for(self, part: Part) -> contextlib.AbstractContextManager[None]:
        """A large part keeps the device between its trials, since it keeps their tensors."""
        if part.need > _LEAST_LIMIT:
            return device_lock.exclusive(self._platform.device)
        return contextlib.nullcontext()

    def _judge(self, part: Part) -> Iterator[Trial]:
        ledger, outcome = Ledger(self._op), _Outcome()
        self._outcomes[part.sizes] = outcome
        for trial in self._under_each_config(part):
            if part.sizes != self._slicer.whole:
                trial = self._as_slice(trial)
            ledger.add_case(trial)
            self._ledger.add_launches(trial)
            if trial.unchecked:
                # If the judge was known to fit, the kernel itself ran out, and a cut will not help.
                is_estimated = part.need < self._cap.most_bytes
                outcome.is_too_large = trial.out_of_memory and not (
                    trial.kernel.called and is_estimated
                )
                break
            yield trial
            for launch in trial.kernel.launches:
                outcome.launches |= launch_names(launch.kernel, launch.candidates)
            outcome.was_stopped |= trial.kernel.error is not None or trial.kernel.crashed
        outcome.left_open = left_open(Claim(self.case.dtype, does_work=False), ledger)
        outcome.has_gaps = bool(ledger.gaps) or not ledger.cases

    def _under_each_config(self, part: Part) -> Iterator[Trial]:
        is_deep = self._ledger.products >= DEEP_PRODUCTS
        specs = (TensorSpec(FAN_IN_SCALED) if is_deep else PLAIN,)
        case = Case(self._slicer.params(part.sizes), self.case.dtype, specs=specs)
        yield (first := self._trial(case, part.need, caught=frozenset()))
        configs = max((len(launch.candidates) for launch in first.kernel.launches), default=1)
        has_same_bits = bool(first.outputs.values) and not first.findings
        for pick in range(1, configs):
            other = replace(case, config=pick)
            if has_same_bits:  # Bits that have passed need no reference, which costs most.
                trial = self._attempt(self._op.unjudged, other, Effort.HASTY, None)
                is_whole = trial.outputs.values and not (trial.findings or trial.unchecked)
                has_same_bits = bool(is_whole) and not difference(
                    first.outputs.values, trial.outputs.values
                )
            if has_same_bits:
                checked = first.outputs.is_memory_checked
                outputs = replace(trial.outputs, evidence=Evidence(), is_memory_checked=checked)
                yield replace(trial, outputs=outputs)
            else:
                yield self._trial(other, part.need, caught=None)

    def _as_slice(self, trial: Trial) -> Trial:
        new = triage(self._op, trial).new
        if {finding.kind for finding in new} == {Kind.EXCEPTION}:
            # A slice may break a rule between sizes that the ranges and the workload both keep.
            return replace(trial, findings=(), unchecked=new[0].message)
        return replace(trial, slice_of=label_of(self.case))

    def _trial(self, case: Case, need: int, caught: Planted | None) -> Trial:
        op = self._op
        trial = self._attempt(op, case, Effort.SURE, caught)
        if (
            not (trial.outputs.mismatches and triage(op, trial).new)
            or 2 * need > self._cap.most_bytes
        ):
            return trial
        # Tracing it to a line takes more memory, and must not lose the finding.
        traced = self._attempt(op, case, Effort.DIAGNOSED, None)
        return traced if triage(op, traced).new else trial

    def _attempt(self, op: Op, case: Case, effort: Effort, caught: Planted | None) -> Trial:
        device = self._platform.device

        def within_the_cap() -> Trial:
            with (
                isolation.patience(_PATIENCE_S),
                memory.capped(self._cap.most_bytes + _LEAST_LIMIT, device),
            ):
                return self._build_and_judge(op, case, effort, caught)

        return taking_turns(device, case, within_the_cap)

    def _build_and_judge(self, op: Op, case: Case, effort: Effort, caught: Planted | None) -> Trial:
        platform, blank = self._platform, Trial(Sample(case, []))
        try:
            sample = guarded_sample(op, case, platform.device)
            trial = run_trial(op, sample, platform, effort=effort, caught=caught)
        except Unsupported as error:
            return unchecked_for(blank, error)
        except DeclarationError as error:
            return replace(blank, unchecked=str(error))
        if (
            trial.kernel.crashed
            and trial.findings[0].kind is Kind.HANG
            and not platform.is_hardware
        ):
            return replace(blank, unchecked=f"one call takes this CPU over {_PATIENCE_S:g} s")
        return trial

    def _left_open(self, plan: WorkloadPlan) -> list[str]:
        return self._in_parts(plan, only_gaps=False) or self._not_run(plan)

    def _in_parts(self, plan: WorkloadPlan, *, only_gaps: bool) -> list[str]:
        reasons = list(plan.obstacles)
        for part in plan.parts:
            outcome = self._outcomes[part.sizes]
            if outcome.has_gaps or not only_gaps:
                is_slice = part.sizes != self._slicer.whole
                place = f"in the slice {self._label(part.sizes)}, " if is_slice else ""
                reasons += [place + reason for reason in outcome.left_open]
        if plan.unreachable:
            reasons.append(f"no slice within {self._cap} runs {listed(plan.unreachable)}")
        return reasons

    def _not_run(self, plan: WorkloadPlan) -> list[str]:
        """What is left open because it did not run, and not because a planted error passed."""
        if reasons := self._in_parts(plan, only_gaps=True):
            return reasons
        launched = {name for part in plan.parts for name in self._outcomes[part.sizes].launches}
        if self._traces and self._ledger.allows_dry_run and not plan.is_traced:
            return ["no dry run could tell which kernels it launches"]
        was_stopped = any(self._outcomes[part.sizes].was_stopped for part in plan.parts)
        if not was_stopped and (missing := sorted(plan.launches - launched)):
            return [f"no slice launched {listed(missing)}"]
        return []

    def _label(self, sizes: Sizes) -> str:
        pairs = zip(self._slicer.axes, sizes, strict=True)
        return ", ".join(f"{axis.name}={size}" for axis, size in pairs)

    def _described(self, plan: WorkloadPlan) -> SlicedWorkload:
        cuts = []
        for at, axis in enumerate(self._slicer.axes):
            largest = max(part.sizes[at] for part in plan.parts)
            if largest < axis.value:
                cuts.append(f"{axis.name} up to {largest:,} of {axis.value:,}")
        slices = tuple(self._label(part.sizes) for part in plan.parts)
        return SlicedWorkload(label_of(self.case), slices, tuple(cuts))
