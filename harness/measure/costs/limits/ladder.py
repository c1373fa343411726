"""The dry runs of one op at the values of one size, each made and surveyed once."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

from kernelgauge.engines.core.engine import Code
from kernelgauge.engines.core.records import Reach
from kernelgauge.measure.costs.limits.rung import BareLaunch, Rung, trace_rung
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.model.errors import DeclarationError, KernelFault, Unsupported, describe
from kernelgauge.model.findings import Kind
from kernelgauge.model.options import Size, holds

_NEIGHBOURS: Final = 256  # how many are tried near a value that `where` or `rejects` rules out
# Work is counted in plain dry runs, so that the outcome does not depend on the machine.
_WORK_OF_A_NEW_KERNEL: Final = 3
_OPERATORS_PER_WORK: Final = 300
_REPEATS_PER_WORK: Final = 4  # further launches of one kernel, as a loop on the host makes them


def is_allowed(plan: DryRunPlan) -> bool:
    """Whether the declaration allows the plan's params.

    A `where` that rules out a workload only serves to keep the search small, so it is ignored.
    """
    op = plan.op
    try:
        binds = all(holds(op.where, workload.params) for workload in op.workloads)
        is_rejected = any(holds(rule.when, plan.params) for rule in op.rejects)
        return not is_rejected and (not binds or holds(op.where, plan.params))
    except DeclarationError:  # such as a lookup in a table of the declared sizes
        return False


class Ladder:
    def __init__(self, plan: DryRunPlan, size: str, base: Rung) -> None:
        """`base` is the dry run of `plan` itself, which the ladders of its other sizes share."""
        self.plan, self.size = plan, size
        self.start: int = plan.params[size]
        spec = plan.op.params[size]
        self.step = spec.multiple_of if isinstance(spec, Size) else 1
        self.rungs: dict[int, Rung] = {self.start: base}
        self.work = 0.0
        self._kernels = {launch.kernel for launch in base.launches}
        self._surveys: dict[BareLaunch, Reach | KernelFault] = {}
        self._covering: dict[Code, list[BareLaunch]] = defaultdict(list)

    def plan_at(self, value: int) -> DryRunPlan:
        params: dict[str, Any] = {**self.plan.params, self.size: value}
        return replace(self.plan, params=params)

    def allowed_near(self, wish: int, low: int, high: int) -> int | None:
        """A value between `low` and `high`, ends excluded, that the declaration allows."""
        for unit in (self.step, self.start):
            nearest = wish // unit * unit
            for distance in range(0, _NEIGHBOURS * unit, unit):
                for value in (nearest - distance, nearest + distance + unit):
                    if low < value < high and value % self.step == 0:
                        if is_allowed(self.plan_at(value)):
                            return value
        for bits in range(high.bit_length(), low.bit_length() - 1, -1):
            value = 1 << bits
            if low < value < high and value % self.step == 0 and is_allowed(self.plan_at(value)):
                return value
        return self._last_allowed(low, min(wish, high - 1))

    def _last_allowed(self, low: int, most: int) -> int | None:
        """The largest allowed value up to `most`, for a `where` that caps the size."""
        steps = range(low // self.step + 1, most // self.step + 1)
        count = bisect.bisect(
            steps, False, key=lambda n: not is_allowed(self.plan_at(n * self.step))
        )
        return steps[count - 1] * self.step if count else None

    def rung(self, value: int) -> Rung:
        if value not in self.rungs:
            self.rungs[value] = rung = trace_rung(self.plan_at(value))
            kernels = {launch.kernel for launch in rung.launches}
            new = kernels - self._kernels
            self._kernels |= new
            self.work += 1 + _WORK_OF_A_NEW_KERNEL * len(new) + rung.operators / _OPERATORS_PER_WORK
            self.work += (len(rung.launches) - len(kernels)) // _REPEATS_PER_WORK
        return self.rungs[value]

    def fault(self, value: int) -> KernelFault | None:
        """The first overflow or grid limit among the launches at that value."""
        return next(
            (found for found in self._surveyed(value) if isinstance(found, KernelFault)), None
        )

    def doubt(self, value: int) -> str:
        """Why a fault at that value cannot be ruled out, if it cannot."""
        for found in self._surveyed(value):
            if isinstance(found, Reach) and found.unchecked:
                return found.unchecked[0]
        return self.rung(value).unknown

    def holds(self, value: int) -> bool:
        return self.rung(value).is_whole and not (self.fault(value) or self.doubt(value))

    def reach(self, launch: BareLaunch) -> Reach:
        """How near this launch comes to a limit. It is surveyed even if a larger one covers it."""
        return reach_of(self._survey(launch))

    def autotuned_share(self, value: int) -> float:
        """How near to a limit the surveyed autotuned launches come at that value."""
        surveyed = [launch for launch in self.rung(value).launches if launch in self._surveys]
        autotuned = [launch for launch in surveyed if launch.configs > 1]
        return max((self.reach(launch).share for launch in autotuned), default=0)

    def is_covered(self, launch: BareLaunch) -> bool:
        """Whether a launch of the same code has held, with no size smaller."""
        return any(other.covers(launch) for other in self._covering[launch.kernel])

    def _surveyed(self, value: int) -> Iterator[Reach | KernelFault]:
        for launch in self.rung(value).launches:
            if launch in self._surveys or not self.is_covered(launch):
                yield self._survey(launch)

    def _survey(self, launch: BareLaunch) -> Reach | KernelFault:
        if launch not in self._surveys:
            self._surveys[launch] = found = survey_of(launch)
            if isinstance(found, Reach):
                if not (found.unchecked or found.uniform_branches):
                    self._covering[launch.kernel].append(launch)
        return self._surveys[launch]


def reach_of(found: Reach | KernelFault) -> Reach:
    return found if isinstance(found, Reach) else Reach(1.0, 1.0)


def survey_of(launch: BareLaunch) -> Reach | KernelFault:
    try:
        return launch.engine.reach(launch.kernel, launch.grid, launch.args, launch.resolve)
    except KernelFault as fault:
        if fault.kind in (Kind.OVERFLOW, Kind.GRID_LIMIT):
            return fault.with_traceback(None)
        doubt = str(fault)
    except Unsupported as reason:
        doubt = str(reason)
    except Exception as error:
        doubt = f"the emulator failed on {launch.kernel.name} with {describe(error)}"
    return Reach(unchecked=(doubt,))
