"""Run the cases of one op in one dtype, in order, until the budget is spent."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import torch

from kernelgauge.call import differentiable
from kernelgauge.check.cases.budget import MOST_GUARANTEE_CASES, Budget, GuaranteeBudget, work_of
from kernelgauge.check.cases.forks import CaseOrder, ForkedCases
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.schedule import Schedule
from kernelgauge.judge.evidence import Evidence
from kernelgauge.judge.judgement import Effort
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.declare import parse_dtype
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import Kind
from kernelgauge.model.guarantees import BY_NAME_ALONE, Guarantee
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.repro.bundle import read_bundle, sample_for
from kernelgauge.trial.calls.card_sharing import taking_turns
from kernelgauge.trial.calls.kernel_run import unchecked_for
from kernelgauge.trial.calls.lost_context import guarded_sample
from kernelgauge.trial.guarantees import case_for, run_sample
from kernelgauge.trial.ledger import Ledger
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import SearchMemory, Trial
from kernelgauge.trial.triage import triage
from kernelgauge.trial.workloads.dry_runs import dry_run, workload_cases
from kernelgauge.trial.workloads.size_limits import SizeLimits, size_limits
from kernelgauge.trial.workloads.values import WorkloadValues

_PINNED_VARIATIONS: Final = 3  # beside the plain run of each `cases` entry
_LARGE_CASE: Final = 0.6  # units of work; such a case runs once
_SANITIZED_CASES: Final = 8
_CASES_FOR_SHARPNESS: Final = 4
_SHARP_ENOUGH: Final = 1e-3  # a relative error; a coarser sharpness is measured again
_BITWISE_GUARANTEES: Final = (Guarantee.DETERMINISTIC, Guarantee.BATCH_INVARIANT)


class CaseRunner:
    def __init__(
        self,
        op: Op,
        dtype: torch.dtype,
        settings: CheckSettings,
        beat: Callable[[], None],
        ref: OpRef | None = None,
        *,
        uses_idle_cores: bool = False,
    ) -> None:
        """`beat` is called before each trial, to show that the process is alive.

        With `uses_idle_cores`, a trial that has nothing new to report may come with no tensors.
        """
        self.op, self.dtype, self.settings, self.beat = op, dtype, settings, beat
        platform = Platform(torch.device(settings.device), settings.gpu)
        self.platform = platform.emulating(mirrors=platform.is_hardware and not settings.is_paired)
        self.budget = Budget(settings)
        self._memory = SearchMemory()
        self.expects_launch = False  # Some case has launched a Triton kernel, so each must.
        self.effort = Effort.SURE  # how carefully `trials` judges its cases
        self._schedule = Schedule(op, dtype, settings.seed)
        self._drawn: list[Case] = []
        self.ref = ref
        self.ledger = Ledger(op)
        self._with_values: list[Case] = []
        # By kernel and autotune config: a case that could pick it, and from how many configs.
        self._candidates: dict[tuple[str, str], tuple[Case, int]] = {}
        self._configs_run: set[tuple[str, str]] = set()
        self._last_work = 0.0
        self._forks: ForkedCases | None = None
        if uses_idle_cores:
            self._forks = ForkedCases(op, self._run_order, beat, settings.timeout)

    @property
    def other_dtypes(self) -> list[torch.dtype]:
        return [dtype for dtype in self.op.dtypes if dtype != self.dtype]

    @property
    def tries_undeclared(self) -> bool:
        """Whether this search also tries what the op has not claimed.

        Beside a GPU the emulator does that, since a try that goes wrong costs it no CUDA context.
        """
        settings = self.settings
        if settings.is_beside_the_emulator or self.ledger.gaps or self.budget.cut_short:
            return False
        return settings.is_first_search and settings.probes

    @cached_property
    def opening_cases(self) -> list[Case]:
        """A small case and a ragged one."""
        return list(itertools.islice(Schedule(self.op, self.dtype, self.settings.seed), 2))

    def run(self, source: Case | Sample, effort: Effort, **options: Any) -> Trial:
        """The `options` are those of `run_trial`."""
        self.beat()
        return self._run(source, effort, expects_launch=self.expects_launch, **options)

    def continue_past(self, waived: Mapping[Kind, str]) -> None:
        """Call this after a failure. Later ones are diagnosed, so that lines tell them apart."""
        if self._forks:  # The forks would not see the changes below.
            self._forks.close()
        self._forks, self.effort = None, Effort.DIAGNOSED
        self.platform = self.platform.emulating(waived=waived)

    def _run_order(self, order: CaseOrder) -> Trial:
        """This may run in a fork, so it reads nothing that changes during the search."""
        return self._run(
            order.case,
            self.effort,
            so_far=order.so_far,
            caught=order.caught,
            expects_launch=order.expects_launch,
        )

    def _run(self, source: Case | Sample, effort: Effort, **options: Any) -> Trial:
        op, device = self.op, self.platform.device
        case = source if isinstance(source, Case) else source.case

        def build_and_judge() -> Trial:
            try:
                sample = guarded_sample(op, case, device) if isinstance(source, Case) else source
            except Unsupported as error:
                trial = unchecked_for(Trial(Sample(case, [])), error)
                return replace(trial, unchecked=f"the builder could not run: {error}")
            return run_sample(
                op, sample, self.platform, effort=effort, search_memory=self._memory, **options
            )

        return taking_turns(device, case, build_and_judge)

    def trials(self) -> Iterator[tuple[Trial, bool]]:
        """The declaration's `cases`, then drawn ones. Each comes with whether it can shrink."""
        for source in self._pinned():
            trial = self.run(source, self.effort, caught=self.ledger.evidence.caught)
            self._count(source, trial, drawn=False)
            yield trial, isinstance(source, Case)
        try:
            for trial in self._drawn_trials():
                yield trial, True
        finally:
            if self._forks:
                self._forks.close()
        self.ledger.search_is_complete = not self.budget.cut_short

    def _drawn_trials(self) -> Iterator[Trial]:
        """The scheduled cases, then the values, sizes and autotune configs that those missed."""
        budget = self.budget
        scheduled = iter(self._schedule)
        for case, trial in self._in_turn(scheduled, budget.is_spent, self._scheduled_ahead):
            self._drawn.append(case)
            yield trial
        if self.settings.examples is not None or budget.cut_short or budget.has_given_up:
            return
        completing = self._schedule.completing(self._drawn, list(self._with_values))
        for _, trial in self._in_turn(completing, budget.is_out_of_time, self._ahead):
            yield trial
        # Which config is still to run depends on the trial just before.
        for _, trial in self._in_turn(self._configs_left(), budget.is_out_of_time, lambda: 1):
            yield trial

    def _ahead(self) -> int:
        """How many cases to draw ahead. The first few go singly, since later ones build on them."""
        return 1 if self.budget.drawn < _CASES_FOR_SHARPNESS else self.budget.cases_ahead

    def _scheduled_ahead(self) -> int:
        return max(min(self._ahead(), self.budget.fewest_cases_left), 1)

    def _in_turn(
        self, cases: Iterator[Case], is_over: Callable[[], bool], ahead: Callable[[], int]
    ) -> Iterator[tuple[Case, Trial]]:
        """Run the cases in order, with `ahead()` of them drawn so that forks can start on them."""
        waiting: deque[CaseOrder] = deque()
        while True:
            if waiting and waiting[0].expects_launch != self.expects_launch:
                waiting = deque(
                    replace(order, expects_launch=self.expects_launch) for order in waiting
                )
            for case in itertools.islice(cases, max(ahead() - len(waiting), 0)):
                caught = self.ledger.evidence.caught
                waiting.append(
                    CaseOrder(case, self._evidence_so_far(), caught, self.expects_launch)
                )
            if not waiting or is_over():
                return
            self.beat()
            trial = self._forks.first_of(waiting) if self._forks else self._run_order(waiting[0])
            case = waiting.popleft().case
            self._count(case, trial, drawn=True)
            yield case, trial

    def _configs_left(self) -> Iterator[Case]:
        tried: set[tuple[int, int]] = set()  # a config that does not fit the card never runs
        for config, (case, count) in list(self._candidates.items()):
            for pick in range(count):
                if config not in self._configs_run and (id(case), pick) not in tried:
                    tried.add((id(case), pick))
                    yield replace(case, config=pick)

    def guarantee_trials(self, *, early: bool) -> Iterator[Trial]:
        """Test the declared guarantees. An `early` trial must be the op's first in its process."""
        op, is_first_search = self.op, self.settings.is_first_search
        for guarantee in op.guarantees:
            cases: Iterable[tuple[int, Case]] = enumerate(self._drawn_for_guarantees())
            if guarantee is Guarantee.CUDA_GRAPH and is_first_search:
                cases = itertools.islice(cases, 1) if early else itertools.islice(cases, 1, None)
            elif early:
                continue
            elif not is_first_search:
                # It may get one case only. A bitwise guarantee needs one with several programs.
                larger_first = guarantee in _BITWISE_GUARANTEES
                cases = enumerate(self._drawn_for_guarantees(larger_first), 1)
            budget = GuaranteeBudget(self.budget, is_first_search=is_first_search)
            for index, case in cases:
                trial = self.run(case_for(guarantee, op, case, index), Effort.SURE)
                self.ledger.add_guarantee(trial)
                yield trial
                budget.spend(trial)
                if budget.is_spent() or trial.unchecked or triage(op, trial).new:
                    break

    def for_sanitizer(self) -> list[Case]:
        """A small case, a ragged one, and the next ones that the seed draws."""
        cases = Schedule(self.op, self.dtype, self.settings.seed)
        return list(itertools.islice(cases, _SANITIZED_CASES))

    def _drawn_for_guarantees(self, larger_first: bool = False) -> Iterator[Case]:
        """A small case, a ragged one, and then some of those that the search has run."""
        yield from reversed(self.opening_cases) if larger_first else self.opening_cases
        step = max(len(self._drawn) // MOST_GUARANTEE_CASES, 1)
        yield from self._drawn[len(self.opening_cases) + 1 :: step]

    def probes(self) -> Iterator[Trial]:
        """One or two cheap cases for each guarantee that is not declared."""
        for guarantee in BY_NAME_ALONE:
            # The module `beyond` tries inputs that are not finite.
            if guarantee in (*self.op.guarantees, Guarantee.NONFINITE_INPUTS):
                continue
            for case in self.opening_cases:
                trial = self.run(case_for(guarantee, self.op, case, 0), Effort.HASTY)
                yield trial
                if trial.findings or (not trial.guarantee_untested and self.budget.is_costly):
                    break

    def dry_runs(self) -> Iterator[Trial]:
        """Call this after `trials`, which show whether the kernel can run without its data."""
        if not self.ledger.allows_dry_run:
            return
        for case in workload_cases(self.op, self.dtype):
            self.beat()
            trial = dry_run(self.op, case, self.platform.gpu)
            self.ledger.add_dry_run(trial)
            yield trial

    def size_limits(self) -> SizeLimits:
        """Call this after `trials`. Beside a GPU, the emulator's search finds the limits."""
        op, settings = self.op, self.settings
        if settings.is_beside_the_emulator or not (
            self.ledger.allows_dry_run and settings.workloads
        ):
            return SizeLimits()
        if not (op.workloads or (settings.is_first_search and settings.probes)):
            return SizeLimits()
        self.beat()
        before = itertools.takewhile(lambda dtype: dtype != self.dtype, op.dtypes)
        asked = settings.dtypes or tuple(map(dtype_name, op.dtypes))
        earlier = [dtype for dtype in before if dtype_name(dtype) in asked]
        return size_limits(op, self.ref, self.dtype, self.platform.gpu, earlier)

    def workloads(self) -> Iterator[WorkloadValues]:
        """Call this after `trials`, which show what judging a workload will cost."""
        for case in workload_cases(self.op, self.dtype, dry=False):
            self.beat()
            cap = self.settings.memory_cap
            yield WorkloadValues(self.ledger, self.ref, case, self.platform, cap)

    def _evidence_so_far(self) -> Evidence:
        # Sharpness is measured once, which costs least on the small case that is drawn first.
        # But a result may cancel there, as a norm's gradient does in a row of two.
        so_far = self.ledger.evidence
        if self.budget.drawn < _CASES_FOR_SHARPNESS:
            sharp = {
                name: share for name, share in so_far.sharpness.items() if share < _SHARP_ENOUGH
            }
            return replace(so_far, sharpness=sharp)
        return so_far

    def _count(self, source: Case | Sample, trial: Trial, *, drawn: bool) -> None:
        self.budget.spend(trial, drawn=drawn)
        self.ledger.add_case(trial)
        self._last_work = work_of(trial.reference.operators, trial.reference.elements, 0)
        inputs = trial.sample.steps[0] if trial.sample.steps else {}
        self._schedule.learn(trial.blocks, len(differentiable(inputs)), trial.reference.products)
        if isinstance(source, Case) and trial.outputs.values and not trial.outputs.is_empty:
            self._note_values(source, trial)

    def _note_values(self, case: Case, trial: Trial) -> None:
        self._with_values.append(case)
        for launch in trial.kernel.launches:
            for config in launch.candidates:
                self._candidates.setdefault((launch.kernel, config), (case, len(launch.candidates)))
            if launch.config and not launch.trial:
                self._configs_run.add((launch.kernel, launch.config))

    def _pinned(self) -> Iterator[Case | Sample]:
        op, dtype, device = self.op, self.dtype, self.platform.device
        for entry in op.cases:
            if isinstance(entry, Path):
                bundle = read_bundle(entry, device)
                if bundle.sample.steps and not bundle.call and dtype == bundle.dtype_in(op):
                    yield sample_for(op, bundle, device)
                continue
            params = dict(entry)
            if "dtype" in op.params or parse_dtype(params.pop("dtype", dtype)) == dtype:
                yield Case(params, dtype, self.settings.seed % (1 << 32))
                if self._last_work < _LARGE_CASE:
                    yield from (self._schedule.vary(at, params) for at in range(_PINNED_VARIATIONS))
