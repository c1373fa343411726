"""Share a search's cases among forks of its worker, when the pool has cores to lend.

The search takes the trials in their order, whoever ran them. A fork's trial is used only if it has
nothing new to report. The worker runs any other case again, so each finding, crash and bundle comes
from the worker itself. While forks are busy, the worker only waits for them.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import torch

from kernelgauge.call import differentiable
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.evidence import Evidence, Planted
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.op import Op, dtype_name, format_params
from kernelgauge.model.options import Known
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage
from kernelgauge.workers import cores
from kernelgauge.workers.forks import Fork, wait_for_any
from kernelgauge.workers.isolation import Lost

_FEWEST_TO_FORK_FOR: Final = 4  # cases that are waiting


@dataclass(frozen=True, eq=False)
class CaseOrder:
    """A case to run, with all that its trial needs to know about earlier cases."""

    case: Case
    so_far: Evidence
    caught: Planted
    expects_launch: bool


@dataclass(frozen=True)
class _Inherited:
    """A param that may not survive pickling, by its id in the memory that a fork starts with."""

    address: int


# What came of an order in a fork. None if the fork could not tell, as when the builder raises.
_Answer = Trial | Lost | None


def _packed(trial: Trial) -> bytes:
    """The trial without its tensors and its objects of the user's. Other fields go as they are."""
    launches = []
    for launch in trial.kernel.launches:
        integers = {name: value for name, value in launch.constants.items() if type(value) is int}
        launches.append(replace(launch, constants=integers))
    steps = []
    for inputs in trial.sample.steps:
        with_grad = differentiable(inputs)
        steps.append({path: (x.numel(), path in with_grad) for path, x in tensors(inputs).items()})
    values: tuple[dict[str, Any], ...] = tuple({} for _ in trial.outputs.values)
    light = replace(
        trial,
        sample=Sample(replace(trial.sample.case, params={}), steps),
        kernel=replace(trial.kernel, error=None, launches=tuple(launches)),
        outputs=replace(trial.outputs, values=values, mismatches={}, comparisons={}),
    )
    return pickle.dumps((light, None if trial.kernel.error is None else type(trial.kernel.error)))


def _unpacked(packed: bytes, case: Case) -> Trial:
    """An input comes back as a tensor with as many elements and no data, and an error as a type."""
    light, error_type = pickle.loads(packed)
    steps = []
    for described in light.sample.steps:
        inputs = {}
        for path, (count, with_grad) in described.items():
            zero = torch.zeros((), dtype=torch.float32, device="cpu")
            inputs[path] = zero.expand(count).requires_grad_(with_grad)
        steps.append(inputs)
    error = None if error_type is None else error_type.__new__(error_type)
    return replace(light, sample=Sample(case, steps), kernel=replace(light.kernel, error=error))


def _answer(
    run: Callable[[CaseOrder], Trial], inherited: dict[int, Any], order: CaseOrder
) -> bytes | None:
    params = dict(order.case.params)
    for name, value in params.items():
        if isinstance(value, _Inherited):
            params[name] = inherited[value.address]
    try:
        packed = _packed(run(replace(order, case=replace(order.case, params=params))))
        _unpacked(packed, order.case)
    except Exception:  # The builder raised, or the trial cannot travel. The worker runs the case.
        return None
    return packed


class _Lane:
    """One fork, and the order that it is working on."""

    def __init__(
        self, run: Callable[[CaseOrder], Trial], values: list[Any], stall_s: float
    ) -> None:
        """The fork can be given cases whose params are integers or among `values`."""
        self._inherited = {id(value): value for value in values}
        self.fork = Fork(partial(_answer, run, self._inherited), stall_s)
        self.order: CaseOrder | None = None

    def can_take(self, order: CaseOrder) -> bool:
        values = order.case.params.values()
        return all(type(value) is int or id(value) in self._inherited for value in values)

    def take(self, order: CaseOrder) -> None:
        params = {
            name: value if type(value) is int else _Inherited(id(value))
            for name, value in order.case.params.items()
        }
        self.order = order
        self.fork.ask(replace(order, case=replace(order.case, params=params)))


class ForkedCases:
    def __init__(
        self, op: Op, run: Callable[[CaseOrder], Trial], beat: Callable[[], None], stall_s: float
    ) -> None:
        """`run` runs an order in the process that calls it."""
        self._op, self._run, self._beat, self._stall_s = op, run, beat, stall_s
        self._lanes: list[_Lane] = []
        self._answers: dict[CaseOrder, _Answer] = {}
        self._to_run_again: set[CaseOrder] = set()  # those whose answer was not usable
        self._known_seen: set[Known] = set()  # the known faults that the worker itself has seen

    def first_of(self, waiting: Sequence[CaseOrder]) -> Trial:
        """The trial of the first order. Forks may start on the others meanwhile."""
        order = waiting[0]
        if self._lanes or (len(waiting) >= _FEWEST_TO_FORK_FOR and cores.borrow()):
            self._hand_out(waiting)
            while order not in self._answers:
                self._collect()
                self._hand_out(waiting)
        if order not in self._answers:
            return self._run_here(order)
        answer = self._answers.pop(order)
        self._to_run_again.discard(order)
        if isinstance(answer, Trial) and self._is_usable(order, answer):
            return answer
        self._stop_forks()
        trial = self._run_here(order)
        if answer is None or (isinstance(answer, Trial) and answer.out_of_memory):
            self.close()
        elif isinstance(answer, Lost) or self._outcome(answer) != self._outcome(trial):
            # The calls that came before it matter, so only the order of `-j 1` gives its verdict.
            cores.start_again_alone(_disagreement(order.case, answer))
        return trial

    def close(self) -> None:
        """From now on, the worker runs each case that has no answer yet."""
        self._stop_forks()
        cores.give_back()

    def _run_here(self, order: CaseOrder) -> Trial:
        trial = self._run(order)
        verdict = triage(self._op, trial)
        self._known_seen.update(verdict.known)
        if verdict.new:  # Shrinking takes one core.
            self.close()
        return trial

    def _is_usable(self, order: CaseOrder, trial: Trial) -> bool:
        """The search needs the tensors of a failure, and of the first known fault or launch."""
        verdict = triage(self._op, trial)
        if verdict.new or trial.out_of_memory or not self._known_seen.issuperset(verdict.known):
            return False
        return order.expects_launch or not trial.kernel.forward_launches

    def _outcome(self, trial: Trial) -> object:
        verdict = triage(self._op, trial)
        return {finding.kind for finding in verdict.new}, set(verdict.known)

    def _hand_out(self, waiting: Sequence[CaseOrder]) -> None:
        busy = {lane.order for lane in self._lanes if lane.order}
        free = 1 + cores.borrow() - len(busy)
        for order in waiting:
            if free <= 0 or order in self._to_run_again:  # The search may well end at that one.
                return
            if order not in busy and order not in self._answers:
                self._lane_for(order, waiting).take(order)
                free -= 1

    def _lane_for(self, order: CaseOrder, waiting: Sequence[CaseOrder]) -> _Lane:
        for lane in list(self._lanes):
            if lane.order is None:
                if lane.can_take(order):
                    return lane
                self._stop(lane)  # A strategy has drawn a param since it was forked.
        values = [value for pending in waiting for value in pending.case.params.values()]
        for spec in self._op.params.values():
            if isinstance(spec, tuple):
                values += spec
        self._lanes.append(_Lane(self._run, values, self._stall_s))
        return self._lanes[-1]

    def _collect(self) -> None:
        self._beat()
        wait_for_any(lane.fork for lane in self._lanes if lane.order)
        for lane in list(self._lanes):
            order = lane.order
            if order is None or (done := lane.fork.poll()) is None:
                continue
            answer, lane.order = done.result, None
            if isinstance(answer, Lost):
                self._stop(lane)
            elif answer is not None:
                answer = _unpacked(answer, order.case)
            self._answers[order] = answer
            if not (isinstance(answer, Trial) and self._is_usable(order, answer)):
                self._to_run_again.add(order)

    def _stop(self, lane: _Lane) -> None:
        self._lanes.remove(lane)
        lane.fork.stop()

    def _stop_forks(self) -> None:
        for lane in list(self._lanes):
            self._stop(lane)


def _disagreement(case: Case, answer: Trial | Lost) -> str:
    if isinstance(answer, Lost):
        there = answer.message
    else:
        there = f"gave a finding of kind {answer.findings[0].kind}" if answer.findings else "passed"
    return (
        f"in {dtype_name(case.dtype)}, the case {format_params(case.params)} {there} in a forked "
        "process but not when it ran again, so the search was repeated in one process. The kernel "
        "may keep state between calls, or not survive a fork"
    )
