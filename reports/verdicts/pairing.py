"""Set the costs of one run against those of another: which belong together, and which is worse."""

from collections.abc import Sequence
from dataclasses import replace

from kernelgauge.reports.store.metrics import metric_of
from kernelgauge.reports.store.schema import Cost

Costs = Sequence[Cost]  # one metric of one call: a figure for each kernel, or one for the whole

# Sums of floats may differ in their last digits with the order of their terms.
ROUNDING = 1e-9


def pair(before: Costs, after: Costs) -> list[tuple[Cost | None, Cost]]:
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


def sign_of(old: Cost | None, new: Cost) -> int | None:
    """1 if worse, -1 if better, None if there is nothing to compare with."""
    if old is None:
        return None
    sign = _direction(*compared_configs(old, new))
    return None if not sign and new.configs and not old.config_count else sign


def _direction(old: Cost, new: Cost) -> int:
    difference = new.value - old.value
    if abs(difference) <= max(old.slack, new.slack, ROUNDING * abs(old.value)):
        return 0
    return {"higher": 1, "lower": -1}.get(new.worse, 0) * (1 if difference > 0 else -1)


def compared_configs(old: Cost, new: Cost) -> tuple[Cost, Cost]:
    """An autotuned kernel is compared by its worst configs, unless only another one got worse."""
    if new.configs and not old.config_count:  # The earlier run has the first config alone.
        return old, replace(new, value=next(iter(new.configs.values())), detail="")
    if _direction(old, new) > 0:
        return old, new
    for config in new.configs or old.configs:
        if all(config in cost.configs or not cost.configs for cost in (old, new)):
            was, now = (replace(c, value=c.configs.get(config, c.value)) for c in (old, new))
            if _direction(was, now) > 0:
                return was, replace(now, detail=f"with {config}")
    return old, new
