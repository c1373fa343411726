"""Survey and compile each launch of a call for one target, under every autotune config."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from kernelgauge import bridge
from kernelgauge.bridge.targets import CodeProfile, TargetKernel
from kernelgauge.measure.costs.execution import ProfiledLaunch, execution_figures
from kernelgauge.measure.costs.plan import DryRunPlan, Figure
from kernelgauge.measure.costs.resources import MOST_CONFIGS, MOST_VARIANTS
from kernelgauge.measure.costs.surveys import Surveyor
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.gpus import GPUS, targets_of

_Kernel = tuple[str, str]  # phase and name


class _Profiler:
    def __init__(self, plan: DryRunPlan, on_compile: Callable[[str], None]) -> None:
        self._plan, self._on_compile = plan, on_compile
        self._survey = Surveyor()
        self.configs = 1  # the most that any kernel has
        self.launched: set[_Kernel] = set()

    def launches(self, pick: int) -> dict[_Kernel, list[ProfiledLaunch]]:
        """The launches of each kernel that has a config of that number which fits the card."""
        gpu = GPUS[self._plan.gpu]
        surveyed = defaultdict(list)

        def on_launch(phase: str, launch: bridge.DryLaunch) -> None:
            self.configs = max(self.configs, len(launch.configs))
            if 0 not in launch.grid and pick < max(len(launch.configs), 1):
                bound = launch.call.for_target(gpu)
                surveyed[phase, launch.name].append((bound, self._survey(launch)))

        Tracer(replace(self._plan, pick=pick), on_launch).trace(warm=True)
        self.launched.update(surveyed)
        found = {}
        for (phase, name), launches in surveyed.items():
            self._on_compile(name)
            if profiles := _profiles([bound for bound, _ in launches]):
                found[phase, name] = [
                    ProfiledLaunch(survey, profile, gpu, bound.blocks_per_program)
                    for (bound, survey), profile in zip(launches, profiles, strict=True)
                ]
        return found


def _profiles(kernels: list[TargetKernel]) -> list[CodeProfile]:
    """A profile for each launch, or none if any launch does not fit the card.

    The first variant's profile stands for the variants beyond `MOST_VARIANTS`.
    """
    variants = {kernel.key: kernel for kernel in kernels}
    by_key = {}
    for key, kernel in list(variants.items())[:MOST_VARIANTS]:
        if kernel.build().problem:
            return []
        by_key[key] = kernel.profile()
    return [by_key.get(kernel.key, by_key[kernels[0].key]) for kernel in kernels]


def measure_execution(
    plan: DryRunPlan, arch: str, on_compile: Callable[[str], None] = lambda name: None
) -> list[Figure]:
    """Measure fill, pipeline and instructions. Raises Unsupported rather than omit a kernel."""
    plan = replace(plan, gpu=targets_of(plan.op.gpus, [arch])[arch])
    profiler = _Profiler(plan, on_compile)
    phases: dict[str, dict[str, list[list[ProfiledLaunch]]]] = defaultdict(dict)
    pick = 0
    while pick < min(profiler.configs, MOST_CONFIGS):
        for (phase, name), launches in profiler.launches(pick).items():
            phases[phase].setdefault(name, []).append(launches)
        pick += 1
    for phase, name in sorted(profiler.launched):
        if name not in phases.get(phase, ()):
            raise Unsupported(f"none of the first {MOST_CONFIGS} configs of {name} fits")
    figures = []
    for phase, kernels in phases.items():
        figures += execution_figures(phase, GPUS[plan.gpu], kernels)
    return figures
