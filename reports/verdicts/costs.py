"""Judge exact costs. They have no noise, so any worse figure is a regression."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgauge.reports.store.metrics import ACCURACY, format_value, metric_of
from kernelgauge.reports.store.schema import Cost, Run
from kernelgauge.reports.store.series import Series
from kernelgauge.reports.verdicts.acceptance import Acceptances
from kernelgauge.reports.verdicts.outcome import RECENT, Onset, Row, Trend, Verdict

Costs = Sequence[Cost]  # one metric of one call: a figure for each kernel, or one for the whole

# Sums of floats may differ in their last digits with the order of their terms.
ROUNDING = 1e-9
# Traffic that grows by half is another pass over some tensor, not a detail of the tiling.
EXTRA_PASS = 1.45
MOST_PARTS = 4
_COPIES = re.compile(r"aten\W+(clone|copy_?|_to_copy|contiguous)\b")


def judge_costs(
    key: Series, hardware: str, runs: Sequence[Run], states: Sequence[Costs], accepted: Acceptances
) -> Iterator[Row]:
    """Compare the last state with the best that went before, or with one that was accepted."""
    if len(states) == 1:
        yield from (_row(key, hardware, None, cost) for cost in states[0])
        return
    best, since = _baseline(states, 0)
    for old, new in _pair(states[best], states[-1]):
        row = _row(key, hardware, old, new)
        if row.verdict is Verdict.REGRESSED:
            row = replace(row, onset=Onset.between(runs[since - 1], runs[since]))
            row = _allow_for_acceptance(row, new, runs, states, accepted)
        elif row.verdict is Verdict.UNCHANGED and since and len(states) - since <= RECENT:
            earlier = next(was for was, now in _pair(states[since - 1], states[-1]) if now is new)
            news = _row(key, hardware, earlier, new)
            if news.verdict is Verdict.IMPROVED or (earlier is None and since == len(states) - 1):
                row = replace(news, onset=Onset.between(runs[since - 1], runs[since]))
        yield (
            replace(row, trend=_trend(new.kernel, runs, states))
            if since or key.metric == ACCURACY
            else row
        )


def _baseline(states: Sequence[Costs], start: int) -> tuple[int, int]:
    """The index of the baseline state, and where the last change against it began (0 if none)."""
    best, since, worse = start, 0, False
    for index in range(start + 1, len(states)):
        if states[index] is states[index - 1]:
            continue
        signs = [_sign(old, new) for old, new in _pair(states[best], states[index])]
        if 1 in signs:
            since, worse = since if worse else index, True
        elif worse or -1 in signs or None in signs:
            best, since, worse = index, index, False
    return best, since


def _allow_for_acceptance(
    row: Row, cost: Cost, runs: Sequence[Run], states: Sequence[Costs], accepted: Acceptances
) -> Row:
    found = accepted.find(row.series, row.hardware, runs)
    if found is None:
        return row
    start, reason = found
    best, since = _baseline(states, start)
    old = next(old for old, new in _pair(states[best], states[-1]) if new is cost)
    later = _row(row.series, row.hardware, old, cost)
    if later.verdict is Verdict.REGRESSED:
        return replace(later, onset=Onset.between(runs[since - 1], runs[since]))
    return replace(row, accepted=reason) if len(runs) - start <= RECENT else later


def _pair(before: Costs, after: Costs) -> list[tuple[Cost | None, Cost]]:
    """Match kernels by name, and those that were renamed or split by the size of the figure."""
    named = {cost.kernel: cost for cost in before}
    kept = {cost.kernel for cost in after}
    gone = sorted((cost for cost in before if cost.kernel not in kept), key=lambda c: c.value)
    pairs: list[tuple[Cost | None, Cost]] = []
    for cost in sorted(after, key=lambda c: -c.value):
        old = named.get(cost.kernel) or (gone.pop() if gone else None)
        if old is None and cost.value and metric_of(cost.metric).normally_zero:
            old = replace(cost, value=0.0, parts={}, configs={})
        pairs.append((old, cost))
    return pairs


def _sign(old: Cost | None, new: Cost) -> int | None:
    """1 if worse, -1 if better, None if there is nothing to compare with."""
    if old is None:
        return None
    sign = _direction(*_telling(old, new))
    return None if not sign and new.configs and not old.config_count else sign


def _direction(old: Cost, new: Cost) -> int:
    difference = new.value - old.value
    if abs(difference) <= max(old.slack, new.slack, ROUNDING * abs(old.value)):
        return 0
    return {"higher": 1, "lower": -1}.get(new.worse, 0) * (1 if difference > 0 else -1)


def _telling(old: Cost, new: Cost) -> tuple[Cost, Cost]:
    """Of an autotuned kernel: its worst configs, unless another one got worse behind them."""
    if new.configs and not old.config_count:  # the earlier run has the first config alone
        return old, replace(new, value=next(iter(new.configs.values())), detail="")
    for config in new.configs or old.configs if _direction(old, new) < 1 else ():
        if all(config in one.configs or not one.configs for one in (old, new)):
            was, now = (replace(c, value=c.configs.get(config, c.value)) for c in (old, new))
            if _direction(was, now) > 0:
                return was, replace(now, detail=f"with {config}")
    return old, new


def _row(key: Series, hardware: str, old: Cost | None, new: Cost) -> Row:
    verdicts = {None: Verdict.NEW, 0: Verdict.UNCHANGED, 1: Verdict.REGRESSED, -1: Verdict.IMPROVED}
    sign = _sign(old, new)
    if old is not None and sign:
        old, new = _telling(old, new)
    return Row(
        series=key._replace(kernel=new.kernel),
        hardware=hardware,
        exact=True,
        estimate=new.estimate,
        verdict=verdicts[sign],
        before=None if old is None else old.value,
        after=new.value,
        slack=new.slack,
        reason=_cause(old, new, sign > 0) if old and sign else _against_least(new),
    )


def _cause(old: Cost, new: Cost, worse: bool) -> str:
    before, after = _shares(old.parts), _shares(new.parts)
    grown = [name for name in after if after[name] > before.get(name, 0)]
    clauses = [_meaning(old, new, grown, before) if worse else ""]
    if old.kernel != new.kernel:
        clauses.append(f"{new.kernel} takes the place of {old.kernel}")
    clauses += [_moved_parts(before, after, new.metric), new.detail if worse else ""]
    return "; ".join(filter(None, [*clauses, _against_least(new)]))


def _meaning(old: Cost, new: Cost, grown: list[str], before: Mapping[str, float]) -> str:
    metric = metric_of(new.metric)
    if new.metric != "host_syncs" and any(map(_COPIES.search, grown)):
        return "an extra copy in the wrapper"
    added = [name for name in grown if name not in before]
    if new.metric == "launches" and grown and all(name.startswith("aten") for name in grown):
        return "more torch ops in the wrapper"
    if new.metric == "launches" and len(added) > 1:
        return "more kernel launches, as when a fused kernel is split"
    if new.metric == "compiles" and grown and added == grown and "constexpr" not in new.detail:
        return "more kernels to compile"
    if new.metric in ("bytes_read", "bytes_written") and new.value >= EXTRA_PASS * old.value:
        return "an extra pass over memory"
    if new.metric == "host_growth":
        return f"host work is now {format_value(new.value, new.metric)}, as from a nested loop"
    return metric.worse


def _shares(parts: Mapping[str, float]) -> dict[str, float]:
    """Without line numbers, which shift with any edit above them."""
    shares: dict[str, float] = defaultdict(float)
    for name, value in parts.items():
        shares[re.sub(r":\d+$", "", name)] += value
    return dict(shares)


def _moved_parts(before: Mapping[str, float], after: Mapping[str, float], metric: str) -> str:
    moves = {name: after.get(name, 0) - before.get(name, 0) for name in {**after, **before}}
    names = sorted((name for name in moves if moves[name]), key=lambda name: -moves[name])
    words = []
    for name in names[:MOST_PARTS]:
        was, now = (format_value(side.get(name), metric) for side in (before, after))
        if was and now:
            words.append(f"{name} {was} → {now}")
        else:
            words.append(f"{name} is new ({now})" if now else f"{name} is gone")
    if len(names) > MOST_PARTS:
        words.append(f"and {len(names) - MOST_PARTS} more")
    return ", ".join(words)


def _against_least(cost: Cost) -> str:
    return f"{cost.value / cost.least:.3g}x the least possible" if cost.least else ""


def _trend(kernel: str, runs: Sequence[Run], states: Sequence[Costs]) -> Trend:
    points = [
        (run, cost.value)
        for run, state in zip(runs, states, strict=True)
        for cost in state
        if cost.kernel == kernel
    ]
    return Trend([run for run, _ in points], [value for _, value in points])
