"""Judge costs over a series of runs. They have no noise, so one run decides."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelgauge.reports.store.metrics import ACCURACY
from kernelgauge.reports.store.policy import Policy
from kernelgauge.reports.store.schema import Cost, Run
from kernelgauge.reports.store.series import Series
from kernelgauge.reports.verdicts import predictors
from kernelgauge.reports.verdicts.causes import against_least, cause_of
from kernelgauge.reports.verdicts.outcome import RECENT, Onset, Row, Trend, Verdict
from kernelgauge.reports.verdicts.pairing import ROUNDING, Costs, compared_configs, pair, sign_of
from kernelgauge.reports.verdicts.waiving import Waived, Waivers

Track = tuple[Sequence[Run], Sequence[Costs]]

_VERDICTS = {None: Verdict.NEW, 0: Verdict.UNCHANGED, 1: Verdict.REGRESSED, -1: Verdict.IMPROVED}


class _CostStep(NamedTuple):
    start: int  # the first run with this cost
    cost: Cost


@dataclass(frozen=True)
class _CostHistory:
    """The history of one kernel's figure, or of the whole call's."""

    key: Series
    hardware: str
    runs: Sequence[Run]
    steps: Sequence[_CostStep]
    call: Sequence[Track]  # every series of the same op, workload, dtype and pass
    is_strict: bool  # the policy gives it a threshold, which replaces the gate's own judgement

    def onset(self, step: _CostStep) -> Onset:
        return Onset.between(self.runs[step.start - 1], self.runs[step.start])

    def row(self, old: Cost | None) -> Row:
        new = self.steps[-1].cost
        sign = sign_of(old, new)
        if old is not None and sign:
            old, new = compared_configs(old, new)
        return Row(
            series=self.key._replace(kernel=new.kernel),
            hardware=self.hardware,
            exact=True,
            estimate=new.estimate,
            verdict=_VERDICTS[sign],
            before=None if old is None else old.value,
            after=new.value,
            slack=new.slack,
            reason=cause_of(old, new, sign > 0) if old and sign else against_least(new),
        )

    def values(self) -> list[float]:
        """One for each run. The runs before the first step repeat it."""
        values = [self.steps[0].cost.value] * len(self.runs)
        for start, cost in self.steps[1:]:
            values[start:] = [cost.value] * (len(values) - start)
        return values


def judge_costs(
    hardware: str, tracks: Mapping[Series, Track], waivers: Waivers, policy: Policy
) -> Iterator[Row]:
    """Hold each last figure to the best before it, or to a later one that was traded or waived."""
    calls: dict[tuple[str, ...], list[Track]] = defaultdict(list)
    for key, track in tracks.items():
        calls[key.call].append(track)
    for key, (runs, states) in tracks.items():
        starts = [at for at in range(len(states)) if not at or states[at] is not states[at - 1]]
        is_strict = isinstance(policy.rule_for(key), float)
        for cost in states[-1]:
            steps = _lineage(states, starts, cost)
            case = _CostHistory(key, hardware, runs, steps, calls[key.call], is_strict)
            row = _judge(case, waivers)
            if row.onset or len({step.cost.value for step in steps}) > 1 or key.metric == ACCURACY:
                first = steps[0].start
                row = replace(row, trend=Trend(runs[first:], case.values()[first:]))
            yield row


def _lineage(states: Sequence[Costs], starts: list[int], last: Cost) -> list[_CostStep]:
    """The costs that led to `last`, oldest first, through kernels that were renamed or split."""
    steps, state = [_CostStep(starts[-1], last)], states[-1]
    for position in reversed(range(len(starts) - 1)):
        start, cost = starts[position], steps[-1].cost
        earlier = next((old for old in states[start] if old.kernel == cost.kernel), None)
        if earlier is None:
            if any(old.kernel == cost.kernel for at in starts[:position] for old in states[at]):
                continue  # The kernel was only away for a while.
            earlier = next(old for old, new in pair(states[start], state) if new is cost)
        if earlier is None:
            break
        steps.append(_CostStep(start, earlier))
        state = states[start]
        if not any(earlier is old for old in state):  # It is the zero before a new kernel.
            break
    return steps[::-1]


def _baseline(steps: Sequence[_CostStep]) -> tuple[int, int]:
    """The index of the step that is held to, and of the last change against it (0 if none)."""
    best, since, is_worse = 0, 0, False
    for index in range(1, len(steps)):
        sign = sign_of(steps[best].cost, steps[index].cost)
        if sign == 1:
            since, is_worse = since if is_worse else index, True
        elif is_worse or sign != 0:
            best, since, is_worse = index, index, False
    return best, since


def _judge(case: _CostHistory, waivers: Waivers) -> Row:
    row = _against_best(case)
    if row.verdict is not Verdict.REGRESSED:
        return row
    waived = waivers.find(row, case.runs, case.values(), ROUNDING)
    traded = _last_trade(case)
    meant = max(filter(None, [traded, waived]), key=lambda found: found.start, default=None)
    if meant is not None:
        first = sum(step.start <= meant.start for step in case.steps[1:])
        case = replace(case, steps=case.steps[first:])
        later = _against_best(case)
        if later.verdict is Verdict.REGRESSED:
            row = later
        elif len(case.runs) - meant.start > RECENT:
            return later
        elif meant is traded:
            return replace(row, verdict=Verdict.ADVISORY, advice=meant.reason)
        else:
            return replace(row, accepted=meant.reason)
    return waivers.with_limit(row if case.is_strict else _unless_harmless(case, row))


def _against_best(case: _CostHistory) -> Row:
    steps, count = case.steps, len(case.runs)
    if len(steps) == 1 and steps[0].start == count - 1:
        return replace(case.row(None), onset=case.onset(steps[0]) if count > 1 else None)
    best, since = _baseline(steps)
    row = case.row(steps[best].cost)
    if row.verdict is Verdict.UNCHANGED and since and count - steps[since].start <= RECENT:
        news = case.row(steps[since - 1].cost)
        row = news if news.verdict is Verdict.IMPROVED else row
    if row.verdict in (Verdict.REGRESSED, Verdict.IMPROVED):
        return replace(row, onset=case.onset(steps[since]))
    return row


def _unless_harmless(case: _CostHistory, row: Row) -> Row:
    """Harmless steps can add up. The onset is then the step from which their sum has gated."""
    best, since = _baseline(case.steps)
    held, onset = case.steps[best].cost, None
    for step in reversed(case.steps[since:]):
        if advice := predictors.harmless(*compared_configs(held, step.cost)):
            if onset is None:
                return replace(row, verdict=Verdict.ADVISORY, advice=advice)
            break
        onset = case.onset(step)
    return replace(row, onset=onset)


def _last_trade(case: _CostHistory) -> Waived | None:
    """The last run that got worse for something that got better in the same run."""
    if case.is_strict:
        return None
    first, found = 0, None
    for index, step in enumerate(case.steps[1:], 1):
        held = case.steps[first + _baseline(case.steps[first:index])[0]].cost
        previous = case.steps[index - 1].cost
        if sign_of(previous, step.cost) != 1 or sign_of(held, step.cost) != 1:
            continue
        old, new = compared_configs(held, step.cost)
        if not predictors.harmless(old, new):
            changes = _changes(case.call, case.runs[step.start - 1], case.runs[step.start])
            if advice := predictors.explained(old, new, changes):
                first, found = index, Waived(step.start, advice)
    return found


def _changes(call: Sequence[Track], before: Run, after: Run) -> predictors.Call:
    changes = []
    for runs, states in call:
        by_run = dict(zip(map(id, runs), states, strict=True))
        earlier, later = by_run.get(id(before), ()), by_run.get(id(after), ())
        changes += pair(earlier, later)
    return changes
