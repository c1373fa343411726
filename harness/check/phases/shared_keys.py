"""Run cases with the autotune configs that other calls could have left for them.

Calls that agree in an autotuner's key share the config of whichever came first. That matters only
where they could not choose the same configs: a pruner reads an argument outside the key, or a
config does not compile for one of them. If no launches differ in that way, nothing more is run.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

from kernelgauge import bridge
from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.failures.log import FindingLog
from kernelgauge.generate.values import FAN_IN_SCALED
from kernelgauge.model.case import PLAIN, Case
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.findings import Kind
from kernelgauge.model.op import Op
from kernelgauge.model.options import Size, holds
from kernelgauge.trial.records import Trial

_TRIES_PER_CONFIG: Final = 8  # cases that could not choose a config, and are run with it
_MOST_TRIES: Final = 100  # in all. After that, only a config that has had no try gets one
_MOST_VARIATIONS: Final = 120  # of cases, in search of another call with the same key
_MOST_MISSES: Final = 4  # cases that exclude the same configs, and for which none is found
_CHANGES_OF_KEY: Final = 6  # after which a param that has never kept the key is left alone
_IDLE_CHANGES: Final = 4  # after which one that has never mattered is varied only with others
_MOST_VALUES: Final = 8
_MOST_DONORS: Final = (
    3  # calls that offer a wanted config, from which all free params are taken at once
)
_BLOCKS: Final = (1024, 256, 128, 64, 32, 16)

_Kernel = tuple[str, tuple[str, ...]]  # its name and the dtypes of its tensors
_CIRCUMSTANCES: Final = ""  # in place of a param's name: the layouts, values and gradients


@dataclass(frozen=True, eq=False)
class _Call:
    """One decision of an autotuner, and the case in which it was made."""

    case: Case
    decision: bridge.Decision
    slice_of: str

    @property
    def kernel(self) -> _Kernel:
        return self.decision.kernel, self.decision.dtypes


@dataclass
class _Effects:
    """What has come of varying one param."""

    changed_key: int = 0
    kept_key: int = 0
    changed_configs: int = 0  # among those that kept the key

    @property
    def is_in_key(self) -> bool:
        return self.changed_key > 0 and not self.kept_key

    @property
    def is_worth_a_try(self) -> bool:
        if self.is_in_key:
            return self.changed_key < _CHANGES_OF_KEY
        return bool(self.changed_configs or self.changed_key) or self.kept_key < _IDLE_CHANGES


class SharedKeys:
    def __init__(self, op: Op, run: Callable[[Case], Trial]) -> None:
        self._op, self._run = op, run
        self._sizes = {name: spec for name, spec in op.params.items() if isinstance(spec, Size)}
        self._calls: dict[_Kernel, list[_Call]] = defaultdict(list)
        self._effects: dict[tuple[_Kernel, str], _Effects] = defaultdict(_Effects)
        self._tries: Counter[tuple[_Kernel, str]] = Counter()
        self._varied: dict[str, Sequence[bridge.Decision]] = {}  # by the case's text

    def note(self, trial: Trial) -> None:
        """Call this with every trial of the search, including those that `trials` yields."""
        case = trial.sample.case
        if (
            case.guarantee
            or case.tuned_by
            or trial.kernel.error
            or trial.outputs.is_empty
            or not trial.outputs.values
        ):
            return
        for decision in trial.kernel.decisions:
            plain = replace(case, first_call=False, second_call=False)
            call = _Call(plain, decision, trial.slice_of)
            self._calls[call.kernel].append(call)

    def trials(self) -> Iterator[Trial]:
        """Calls that exclude the same configs form a group, and the groups take turns."""
        groups: dict[tuple[_Kernel, frozenset[str]], list[_Call]] = defaultdict(list)
        for kernel, calls in self._calls.items():
            choosable = _choosable(calls)
            prunes_by_key = all(call.decision.prunes_by_key for call in calls)
            for call in calls:
                excluded = call.decision.unfit & choosable
                if not prunes_by_key:
                    excluded |= choosable.difference(call.decision.offered)
                if excluded:
                    groups[kernel, excluded].append(call)
        queues = {group: self._spread(calls) for group, calls in groups.items()}
        misses: Counter[tuple[_Kernel, frozenset[str]]] = Counter()
        while queues := {group: calls for group, calls in queues.items() if calls}:
            for group, calls in queues.items():
                call = calls.pop(0)
                wanted = {
                    config for config in group[1] if self._has_tries_left(call.kernel, config)
                }
                if misses[group] < _MOST_MISSES and wanted - self._choosers(call).keys():
                    yield from self._find_choosers(call, wanted)
                    if wanted - self._choosers(call).keys():
                        misses[group] += 1
                for config, chooser in self._choosers(call).items():
                    if config in wanted:
                        self._tries[call.kernel, config] += 1
                        yield from self._with_config_of(chooser, config, call)

    def _has_tries_left(self, kernel: _Kernel, config: str) -> bool:
        most = _TRIES_PER_CONFIG if self._tries.total() < _MOST_TRIES else 1
        return self._tries[kernel, config] < most

    def _volume(self, case: Case) -> int:
        return math.prod(max(case.params[name], 1) for name in self._sizes)

    def _spread(self, calls: list[_Call]) -> list[_Call]:
        """A case of middling size, the smallest and the largest, and then the others as drawn."""
        distinct: dict[str, _Call] = {}
        for call in calls:
            distinct.setdefault(repr((replace(call.case, config=0), call.decision.key)), call)
        by_size = sorted(distinct.values(), key=lambda call: self._volume(call.case))
        first = [by_size[len(by_size) // 2], by_size[0], by_size[-1]]
        return list(dict.fromkeys([*first, *distinct.values()]))

    def _choosers(self, call: _Call) -> dict[str, _Call]:
        """For each config, the nearest call that has the same key and could choose that config."""
        sharing = [
            other
            for other in self._calls[call.kernel]
            if other.decision.is_cold and other.decision.key == call.decision.key
        ]
        sharing.sort(key=lambda other: _distance(call.case, other.case))
        choosers: dict[str, _Call] = {}
        for other in sharing:
            for config in other.decision.offered:
                if config not in other.decision.unfit and other is not call:
                    choosers.setdefault(config, other)
        return choosers

    def _with_config_of(self, chooser: _Call, config: str, call: _Call) -> Iterator[Trial]:
        case, pick = call.case, chooser.decision.offered.index(config)
        changes = _changes(case, chooser.case)
        if not call.decision.is_cold and repr(chooser.case) == repr(case):
            case = replace(case, config=pick)  # the case's own first launch chooses
        else:
            case = replace(case, tuned_by=replace(chooser.case, params=changes, config=pick))
        # Zeros or tiny values could hide a wrong result. But the key may depend on the values.
        plainer = _with_normal_values(case)
        attempts = [plainer] if plainer is case else [plainer, case]
        for attempt in attempts:
            trial = yield from self._trial(attempt, call.slice_of)
            if trial and trial.borrowed:
                return

    def _trial(self, case: Case, slice_of: str) -> Generator[Trial, None, Trial | None]:
        try:
            trial = replace(self._run(case), slice_of=slice_of)
        except DeclarationError:
            if slice_of:
                return None
            raise
        kinds = {finding.kind for finding in trial.findings}
        # A slice may break a rule between sizes that the ranges and the workload both keep.
        if slice_of and not trial.borrowed and kinds == {Kind.EXCEPTION}:
            return None
        yield trial
        return trial

    def _find_choosers(self, call: _Call, wanted: set[str]) -> Iterator[Trial]:
        """Vary the case, until each wanted config is offered to some call with its key."""
        for names, case, slice_of in self._variations(call, wanted):
            if not (wanted - self._choosers(call).keys()) or len(self._varied) >= _MOST_VARIATIONS:
                return
            if repr(case) in self._varied or not self._may_run(case):
                continue
            trial = yield from self._trial(case, slice_of)
            self._varied[repr(case)] = decisions = trial.kernel.decisions if trial else ()
            if len(names) == 1:
                effects = self._effects[call.kernel, names[0]]
                ours = [each for each in decisions if (each.kernel, each.dtypes) == call.kernel]
                sharing = [each for each in ours if each.key == call.decision.key]
                if sharing:
                    effects.kept_key += 1
                else:
                    effects.changed_key += 1
                if any(each.offered != call.decision.offered for each in sharing):
                    effects.changed_configs += 1

    def _may_run(self, case: Case) -> bool:
        """A size of a workload's may be taken only into a case no larger than one that has run."""
        if not holds(self._op.where, case.params):
            return False
        if all(case.params[name] in spec for name, spec in self._sizes.items()):
            return True
        calls = (call for calls in self._calls.values() for call in calls)
        return self._volume(case) <= max(self._volume(call.case) for call in calls)

    def _variations(self, call: _Call, wanted: set[str]) -> Iterator[tuple[list[str], Case, str]]:
        """Yield the params that are changed, the varied case, and the workload that it slices.

        A donor is a call that was offered a wanted config. The variations copy params from it.
        """
        case, kernel = call.case, call.kernel
        donors = [
            other
            for other in self._calls[kernel]
            if other.decision.is_cold and wanted.intersection(other.decision.offered)
        ]
        names = [*self._op.params, _CIRCUMSTANCES]
        names.sort(key=lambda name: -self._effects[kernel, name].changed_configs)
        for name in names:
            effects = self._effects[kernel, name]
            for donor in self._unlike_in(name, case, donors):
                if effects.is_worth_a_try:
                    yield [name], _taking([name], case, donor.case), call.slice_of or donor.slice_of
            # The key may hold a size only roughly, as its next power of two.
            if not effects.changed_key:
                continue
            for size in self._near(name, case):
                if effects.is_worth_a_try and (effects.kept_key or self._is_next(name, case, size)):
                    yield [name], replace(case, params={**case.params, name: size}), call.slice_of
        free = [name for name in names if not self._effects[kernel, name].changed_key]
        if len(free) <= 1:
            return
        step = max(len(donors) // _MOST_DONORS, 1)
        for donor in donors[::step][:_MOST_DONORS]:
            yield free, _taking(free, case, donor.case), call.slice_of or donor.slice_of

    def _unlike_in(self, name: str, case: Case, donors: list[_Call]) -> list[_Call]:
        """Some of the donors, each with another value of that param than the case and the rest."""
        if name == _CIRCUMSTANCES:
            return donors[:1] + donors[-1:]
        by_value: dict[str, _Call] = {}
        for donor in donors:
            by_value.setdefault(repr(donor.case.params[name]), donor)
        by_value.pop(repr(case.params[name]), None)
        unlike = list(by_value.values())
        if name not in self._sizes:
            return unlike[:_MOST_VALUES]
        unlike.sort(key=lambda donor: donor.case.params[name])
        return unlike[:1] + unlike[-1:]

    def _is_next(self, name: str, case: Case, size: int) -> bool:
        return abs(size - case.params[name]) == self._sizes[name].multiple_of

    def _near(self, name: str, case: Case) -> list[int]:
        """The two sizes beside the case's, and the nearest whole numbers of blocks."""
        if name not in self._sizes:
            return []
        spec, now = self._sizes[name], case.params[name]
        sizes = [now - spec.multiple_of, now + spec.multiple_of]
        for block in _BLOCKS:
            sizes += [-(-now // block) * block, now // block * block]
        return [size for size in dict.fromkeys(sizes) if size in spec and size not in (0, now)]


def check_shared_keys(runner: CaseRunner, log: FindingLog, shared_keys: SharedKeys) -> None:
    for trial in shared_keys.trials():
        if log.record(trial, shrink=not trial.slice_of):
            return
        if trial.unchecked and trial.borrowed and not trial.slice_of:
            runner.ledger.add_gap(f"a cached autotune config was not judged: {trial.unchecked}")
        if runner.budget.is_out_of_time():
            runner.ledger.add_gap("the time budget cut the search for shared autotune keys short")
            return


def _choosable(calls: list[_Call]) -> set[str]:
    """The configs that were offered to some call, less those that were unfit wherever tried."""
    decisions = [call.decision for call in calls if call.decision.is_cold]
    offered = {config for decision in decisions for config in decision.offered}
    unfit = {config for decision in decisions for config in decision.unfit}
    return offered - (unfit - {decision.config for decision in decisions})


def _changes(case: Case, other: Case) -> dict[str, Any]:
    return {
        name: value
        for name, value in other.params.items()
        if value is not case.params[name] and repr(value) != repr(case.params[name])
    }


def _distance(case: Case, other: Case) -> tuple[int, bool]:
    return len(_changes(case, other)), case.seed != other.seed


def _taking(names: list[str], case: Case, donor: Case) -> Case:
    taken = {name: donor.params[name] for name in names if name != _CIRCUMSTANCES}
    return replace(donor if _CIRCUMSTANCES in names else case, params={**case.params, **taken})


def _with_normal_values(case: Case) -> Case:
    if {spec.values for spec in (*case.specs, *case.upstream)} <= {PLAIN.values, FAN_IN_SCALED}:
        return case
    specs, upstream = (
        tuple(
            spec if spec.values == FAN_IN_SCALED else replace(spec, values=PLAIN.values)
            for spec in given
        )
        for given in (case.specs, case.upstream)
    )
    return replace(case, specs=specs, upstream=upstream)
