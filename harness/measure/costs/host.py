"""The work on a call's Python path, counted in lines, and how it grows with each param."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from kernelgauge import bridge
from kernelgauge.call import BACKWARD, FORWARD
from kernelgauge.measure.costs.compiles import is_count
from kernelgauge.measure.costs.growth import Growth, Profile, fit_runs, fit_seconds, profile
from kernelgauge.measure.costs.plan import DryRunPlan, Figure
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.options import Size

# A few checks or a helper more are no regression; a loop more is.
_LEAST_STEP_SLACK = 200
_STEP_SLACK_SHARE = 0.5
# Large enough that an inner loop's count is a clean square.
_FIT_SIZE = 128
# A sweep stops doubling here, since a dry run spends tens of microseconds a line.
_MOST_STEPS = 20_000
# A loop in C takes nanoseconds an item, so it shows only among thousands.
_TIMED_SIZES = (4096, 2048)  # the first is used that runs at most _MOST_TIMED_STEPS lines
_MOST_TIMED_STEPS = 150_000
_TIMED_RANGE = 16
_MOST_PARTS = 8

Timer = Callable[[], float]
Profiles = dict[str, Profile]  # by phase


def _profiles(plan: DryRunPlan, timer: Timer | None = None, repeats: int = 1) -> list[Profiles]:
    """Profile the call. A single profile gets a warm-up, since a first call may fill caches."""
    tracer = Tracer(plan)
    with tracer.dry_run() as passes:
        if repeats == 1:
            tracer.run(passes, counts=False)

        def once() -> Profiles:
            call = passes.call()
            _, forward = profile(lambda: call.forward(plan.op.kernel), timer)
            roots = passes.roots(call)
            if roots is None:
                return {FORWARD: forward}
            return {FORWARD: forward, BACKWARD: profile(lambda: call.backward(*roots), timer)[1]}

        return [once() for _ in range(repeats)]


def _steps(profiles: Profiles) -> int:
    return sum(sum(counted.runs.values()) for counted in profiles.values())


def _try(
    plan: DryRunPlan, param: str, size: int, timer: Timer | None = None, repeats: int = 1
) -> list[Profiles]:
    """Profile the call at another size. The list is empty if the op does not accept that size."""
    with contextlib.suppress(Unsupported, KernelFault, *bridge.COMPILE_ERRORS):
        if (other := plan.at(param, size)) is not None:
            return _profiles(other, timer, repeats)
    return []


def _sweep(plan: DryRunPlan, param: str, here: Profiles) -> dict[int, Profiles]:
    """Profiles at three rising sizes; fewer if the param changes nothing, or cannot be swept."""
    value, domain = plan.params[param], plan.op.params[param]
    step = domain.multiple_of if isinstance(domain, Size) else 1
    halves = [size for part in (2, 4) if (size := value // part // step * step)]
    doubles = [value << shift for shift in range(1, _FIT_SIZE.bit_length())]
    found = {value: here}
    for sizes in (halves, doubles[:2]) if value >= _FIT_SIZE else (doubles, halves):
        for size in sizes:
            top = max(found)
            if len(found) >= 3 and (top >= _FIT_SIZE or _steps(found[top]) >= _MOST_STEPS):
                break
            if not (profiles := _try(plan, param, size)):
                break
            if len(found) == 1 and _steps(profiles[0]) == _steps(here):
                return found
            found[size] = profiles[0]
        if len(found) >= 3:
            break
    return {size: found[size] for size in sorted(found)[-3:]}


def _growth(plan: DryRunPlan, param: str, here: Profiles, timer: Timer | None) -> dict[str, Growth]:
    swept = _sweep(plan, param, here)
    phases = [phase for phase in here if all(phase in call for call in swept.values())]
    if len(swept) < 3:
        return {}
    sizes = list(swept)
    fits = {phase: fit_runs(sizes, [call[phase] for call in swept.values()]) for phase in phases}

    per_item = (_steps(swept[sizes[2]]) - _steps(swept[sizes[1]])) / (sizes[2] - sizes[1])
    is_linear = max((fit.power for fit in fits.values()), default=0) == 1
    top = next((n for n in _TIMED_SIZES if n <= n * per_item <= _MOST_TIMED_STEPS), None)
    if is_linear and top and timer:
        ends = (top // _TIMED_RANGE, top)
        small = _try(plan, param, ends[0], timer, repeats=3)
        large = _try(plan, param, ends[1], timer, repeats=2)
        if not (small and large):
            return fits
        for phase in phases:
            runs = ([call[phase] for call in small], [call[phase] for call in large])
            timed = fit_seconds(ends, *runs)
            if timed.power > 1:
                fits[phase] = timed
    return fits


def measure_host(plan: DryRunPlan, timer: Timer | None) -> list[Figure]:
    """`host_growth` is 1 for any growth up to linear: `host_steps` tells those apart.

    With a timer, loops that run inside builtins are looked for too, which takes seconds.
    """
    here = _profiles(plan)[0]
    params = [param for param, value in plan.params.items() if is_count(value)]
    fits = {param: _growth(plan, param, here, timer) for param in params}
    figures = []
    for phase, counted in here.items():
        steps = sum(counted.runs.values())
        busiest = sorted(counted.functions.items(), key=lambda item: -item[1])[:_MOST_PARTS]
        figures.append(
            Figure(
                phase=phase,
                metric="host_steps",
                value=steps,
                slack=max(_LEAST_STEP_SLACK, round(_STEP_SLACK_SHARE * steps)),
                parts=dict(busiest),
                detail=counted.busiest_line,
            )
        )
        growth = Figure(phase=phase, metric="host_growth", value=1, detail="constant")
        growing = {p: fit[phase] for p, fit in fits.items() if phase in fit and fit[phase].power}
        if growing:
            param = max(growing, key=lambda name: growing[name].power)
            growth = replace(
                growth, value=growing[param].power, detail=growing[param].clause(param)
            )
        figures.append(growth)
    return figures
