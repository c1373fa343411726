"""Choose the cases that stand for a workload: itself if it fits the cap, and else its slices.

Between them the slices must run all the code that the workload runs. This makes dry runs, so it
belongs in a process of its own.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Final

import torch

from kernelgauge.measure.costs.code_run import code_run
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.model.op import Op
from kernelgauge.trial.workloads.cap import Cap
from kernelgauge.trial.workloads.slices import Focus, Sizes, Slicer, with_size

# The other sizes of a slice go down to 2 before it takes more than this, to save time.
_CHEAP_BYTES: Final = 64 << 20


@dataclass(frozen=True)
class Request:
    workload: int  # its index among the op's
    dtype: torch.dtype
    steps: int
    cap: Cap
    traces: bool  # whether to find out which code the workload runs
    too_large: frozenset[Sizes] = frozenset()  # these ran out of memory, whatever the estimate
    growth: Mapping[Focus, int] = field(default_factory=dict)  # a factor on the other sizes


@dataclass(frozen=True)
class Part:
    sizes: Sizes
    need: int  # in bytes
    focus: Focus | None = None  # None for the whole, and for a slice that is there for some code


@dataclass(frozen=True)
class WorkloadPlan:
    parts: tuple[Part, ...] = ()
    obstacles: tuple[str, ...] = ()  # what no part stands for, as clauses
    launches: frozenset[str] = frozenset()  # those of the workload, which the parts must make
    unreachable: tuple[str, ...] = ()  # code that runs at no size within the cap
    is_traced: bool = False  # a dry run has shown which code the workload runs


def plans(op: Op, request: Request) -> Iterator[WorkloadPlan]:
    """Yield a plan by sizes alone, and then one with the slices that run all the code."""
    planner = _Planner(replace(op, steps=request.steps), request)
    if (need := planner.need(planner.slicer.whole)) is not None:
        yield WorkloadPlan((Part(planner.slicer.whole, need),), is_traced=True)
        return
    plan = planner.by_sizes()
    yield plan
    if request.traces and not plan.obstacles:
        yield planner.with_all_code(plan)


class _Planner:
    def __init__(self, op: Op, request: Request) -> None:
        self._op, self._request = op, request
        self.slicer = Slicer(op, op.workloads[request.workload].params)
        self.need = functools.cache(self._need)
        self._code = functools.cache(lambda sizes: code_run(self._dry_run(sizes)))

    def _need(self, sizes: Sizes) -> int | None:
        request = self._request
        if sizes in request.too_large:
            return None
        return request.cap.need(self._op, self.slicer.params(sizes), request.dtype)

    def _dry_run(self, sizes: Sizes) -> DryRunPlan:
        request = self._request
        return DryRunPlan(self._op, self.slicer.params(sizes), request.dtype, request.cap.gpu)

    def by_sizes(self) -> WorkloadPlan:
        axes, focuses, parts = self.slicer.axes, self.slicer.focuses(), list[Part]()
        while focuses:
            part = self._slice(focus := focuses.pop(0))
            # A size that is cut to within its range would add nothing to the search.
            if part is None or any(part.sizes[at] < axes[at].least_useful for at in focus):
                names = " and ".join(axes[at].name for at in focus)
                what = f"no slice for {names} fits" if names else "it does not fit"
                return WorkloadPlan(obstacles=(f"{what} {self._request.cap}",))
            parts.append(part)
            if not focuses:  # a choice that every slice has lowered gets a slice of its own
                for at, axis in enumerate(axes):
                    if axis.is_choice and all(part.sizes[at] < axis.value for part in parts):
                        focuses.append((at,))
        return WorkloadPlan(tuple({part.sizes: part for part in parts}.values()))

    def _slice(self, focus: Focus) -> Part | None:
        """The focus is never cut to make room for growth, since the trouble may lie just there."""
        plain = self._slice_with(focus, growth=1)
        grown = self._slice_with(focus, self._request.growth.get(focus, 1))
        if plain and grown and all(grown.sizes[at] >= plain.sizes[at] for at in focus):
            return grown
        return plain

    def _slice_with(self, focus: Focus, growth: int) -> Part | None:
        slicer = self.slicer
        around, thinnest = slicer.around(focus, growth), slicer.thinnest(focus, growth)
        if self.need(around[0]) is None and self.need(thinnest[-1]) is None:
            candidates: Iterable[Sizes] = slicer.cuts(focus, growth)
        else:
            cheap = (s for s in around[:-1] if (self.need(s) or math.inf) <= _CHEAP_BYTES)
            candidates = itertools.chain(cheap, around[-1:], thinnest)
        for sizes in candidates:
            if (need := self.need(sizes)) is not None:
                return Part(sizes, need, focus)
        return None

    def _on_the_workloads_path(self, part: Part) -> Part:
        """The part with aligned sizes, if it then runs more of what the workload runs."""
        code = self._code(part.sizes).parts
        missing = self._code(self.slicer.whole).parts - code
        sizes = self.slicer.aligned(part.sizes)
        if missing and not missing.isdisjoint(self._code(sizes).parts):
            if (need := self.need(sizes)) is not None:
                return replace(part, sizes=sizes, need=need)
        return part

    def with_all_code(self, plan: WorkloadPlan) -> WorkloadPlan:
        # A slice goes first, so that a wrapper's one-time setup is not taken for the workload's.
        parts = [self._on_the_workloads_path(part) for part in plan.parts]
        judged = set[str]().union(*(self._code(part.sizes).parts for part in parts))
        whole, unreachable = self._code(self.slicer.whole), []
        while missing := [*sorted(whole.launches - judged), *sorted(whole.lines - judged)]:
            sizes = self._least_that_runs(missing[0])
            if (need := self.need(sizes)) is None:
                unreachable.append(missing[0])
            else:
                parts.append(Part(sizes, need))
            judged |= self._code(sizes).parts
        return replace(
            plan,
            parts=tuple(parts),
            launches=frozenset(() if whole.guessed else whole.launches),
            unreachable=tuple(unreachable),
            is_traced=True,
        )

    def _least_that_runs(self, code: str) -> Sizes:
        """Lower each size in turn, the largest first, for as long as that code still runs."""
        slicer, sizes = self.slicer, self.slicer.whole
        for at in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            if slicer.axes[at].is_choice:
                continue
            lower = [with_size(sizes, at, n) for n in slicer.axes[at].lower_values if n > 1]
            lower = list(filter(slicer.allows, lower))
            while lower:
                middle = len(lower) // 2
                if code in self._code(lower[middle]).parts:
                    sizes, lower = lower[middle], lower[:middle]
                else:
                    lower = lower[middle + 1 :]
        return sizes
