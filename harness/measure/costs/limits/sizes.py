"""Find the limit of each size of one workload, under each autotune config that could lower it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

from kernelgauge.measure.costs.limits.climb import Climb
from kernelgauge.measure.costs.limits.ladder import Ladder, reach_of, survey_of
from kernelgauge.measure.costs.limits.rung import BareLaunch, Rung, trace_rung
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.workloads import picks_among
from kernelgauge.model.limits import FAULTY, LimitKind, SizeLimit
from kernelgauge.model.options import Size

# Another config gets its own climb if one of its launches is this many times nearer to a limit.
_NEARER: Final = 1.25

# The share of a limit that is used, by autotuned kernel and by "int32" or "grid".
Shares = dict[tuple[str, str], float]


def _is_size(spec: Any, value: Any) -> bool:
    """A listed choice is no size, since the list may be all that the kernel supports."""
    if type(value) is not int or value < 1:
        return False
    if isinstance(spec, tuple):
        return all(type(choice) is int and choice < value for choice in spec)
    return isinstance(spec, Size) or repr(spec).startswith("integers(")


def sizes_of(plan: DryRunPlan) -> list[str]:
    return [name for name, spec in plan.op.params.items() if _is_size(spec, plan.params[name])]


def find_limits(plan: DryRunPlan, headroom: float) -> Iterator[SizeLimit]:
    """Yield each size's limit. The values tried lie closer together within the headroom."""
    base = functools.cache(lambda pick: trace_rung(replace(plan, pick=pick)))
    shares = functools.cache(lambda pick: _shares(base(pick)))
    for size in sizes_of(plan):
        first, top = Ladder(plan, size, base(0)), int(plan.params[size] * headroom)
        limit = Climb(first, top).run()
        launches = [launch for rung in first.rungs.values() for launch in rung.launches]
        for pick in picks_among(max((launch.configs for launch in launches), default=1))[1:]:
            other = Ladder(replace(plan, pick=pick), size, base(pick))
            if _is_nearer(shares(pick), shares(0), limit) or _fails_sooner(other, first, limit):
                limit = min(limit, Climb(other, top).run(), key=_urgency)
        yield limit


def _urgency(limit: SizeLimit) -> tuple[int, int]:
    if limit.kind in FAULTY:
        return 0, limit.stops_at or 0
    return 1 if limit.kind is LimitKind.UNKNOWN else 2, limit.holds_up_to or 0


def _is_nearer(other: Shares, first: Shares, limit: SizeLimit) -> bool:
    """Whether another config starts out nearer to a limit, and near enough to get there."""
    for key, share in other.items():
        if share > _NEARER * first.get(key, 0) and share * max(limit.factor, 1) ** 2 > 1:
            return True
    return False


def _fails_sooner(other: Ladder, first: Ladder, limit: SizeLimit) -> bool:
    """Whether `other` fails at a value where `first` was near a limit or ran other kernels."""
    at_start = {(each.kernel.name, each.configs) for each in _autotuned(first.rung(first.start))}
    tried: set[object] = set()  # the code that has been tried at a larger value
    for value in sorted(first.rungs, reverse=True):
        if value >= (limit.stops_at or math.inf) or first.fault(value):
            continue
        launches = [
            each for each in _autotuned(first.rung(value)) if each.kernel.outline not in tried
        ]
        is_new = any((each.kernel.name, each.configs) not in at_start for each in launches)
        if launches and (is_new or first.autotuned_share(value) * _NEARER > 1):
            tried.update(launch.kernel.outline for launch in launches)
            if other.fault(value):
                return True
    return False


def _autotuned(rung: Rung) -> list[BareLaunch]:
    return [launch for launch in rung.launches if launch.configs > 1]


def _shares(rung: Rung) -> Shares:
    shares: Shares = {}
    for launch in _autotuned(rung):
        reach, name = reach_of(survey_of(launch)), launch.kernel.name
        for what, share in (("int32", reach.int32_share), ("grid", reach.grid_share)):
            shares[name, what] = max(share, shares.get((name, what), 0))
    return shares
