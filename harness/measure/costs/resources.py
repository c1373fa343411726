"""What each kernel of a call uses on one target, and whether it compiles and fits there."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kernelgauge import bridge
from kernelgauge.bridge.targets import Build, Resources, TargetKernel
from kernelgauge.bridge.triton import child
from kernelgauge.measure.costs.plan import DryRunPlan, Figure
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.gpus import GPUS, targets_of

# Only this many variants of a kernel are compiled. A loop over tensors whose size is a constexpr
# can have a thousand, and the `compiles` metric already reports that.
MOST_VARIANTS = 12
# Compiling stops once this many configs fit. Some libraries have hundreds, at a second or two each.
MOST_CONFIGS = 32
# Registers are granted eight at a time, and an unrelated edit moves the count by a few.
_REGISTER_SLACK = 8


@dataclass(frozen=True)
class _Launch:
    phase: str
    name: str
    kernel: TargetKernel
    config: str | None
    configs: int


@dataclass(frozen=True)
class TargetFit:
    figures: list[Figure] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # a sentence, by kernel
    unchecked: str | None = None
    remarks: list[str] = field(default_factory=list)  # what the figures leave out

    @property
    def findings(self) -> list[Finding]:
        return [Finding(Kind.COMPILE, text, kernel) for kernel, text in self.problems.items()]


def _launches(plan: DryRunPlan) -> tuple[list[_Launch], bool]:
    """Every launch, bound for the plan's GPU, and whether any value was made up."""
    found, target = [], GPUS[plan.gpu]

    def on_launch(phase: str, launch: bridge.DryLaunch) -> None:
        kernel = launch.call.for_target(target)
        found.append(_Launch(phase, launch.name, kernel, launch.config, len(launch.configs)))

    tracer = Tracer(plan, on_launch)
    tracer.trace()
    return found, any(traced.guessed for traced in tracer.passes.values())


def fit_target(plan: DryRunPlan, arch: str, on_compile: Callable[[str], None]) -> TargetFit:
    """`measure_resources`, with made-up values if the wrapper needs any. It does not raise."""
    try:
        return plan.guessing(lambda guessed: measure_resources(guessed, arch, on_compile))
    except bridge.COMPILE_ERRORS as error:  # the wrapper compiled it, to choose its launch
        return TargetFit([], {"": f"on {arch}, a kernel does not compile: {child.describe(error)}"})
    except (Unsupported, KernelFault) as reason:
        return TargetFit(unchecked=f"not compiled for {arch}: {reason}")


def measure_resources(
    plan: DryRunPlan, arch: str, on_compile: Callable[[str], None] = lambda name: None
) -> TargetFit:
    """Compile each kernel of the call for `arch`, and report what it uses.

    An autotuned kernel fits if any of its configs does. Its figures are the worst over all the
    configs that fit, since any of those may win on the card.
    """
    plan = replace(plan, gpu=targets_of(plan.op.gpus, [arch])[arch])
    launches, guessed = _launches(plan)
    by_pick = [launches]

    def all_that_fit(position: int) -> list[tuple[_Launch, Build]]:
        """The builds of that launch's configs that fit, or the first build if none does."""
        default, tried = launches[position], []
        for pick in range(max(default.configs, 1)):
            if pick == len(by_pick):
                by_pick.append(_launches(replace(plan, pick=pick))[0])
            # A config can add launches of other kernels, so count among this kernel's own.
            ordinal = sum(earlier.name == default.name for earlier in launches[:position])
            same_kernel = [other for other in by_pick[pick] if other.name == default.name]
            for launch in same_kernel[ordinal : ordinal + 1]:
                on_compile(launch.name)
                tried.append((launch, launch.kernel.build()))
            fitting = [(launch, build) for launch, build in tried if not build.problem]
            if len(fitting) == MOST_CONFIGS:
                break
        return fitting or tried[:1]

    variants: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for position, launch in enumerate(launches):
        variants[launch.phase, launch.name].setdefault(launch.kernel.key, position)

    fit = TargetFit()
    for (phase, name), positions in variants.items():
        built = []
        for position in list(positions.values())[:MOST_VARIANTS]:
            built += all_that_fit(position)
        for launch, build in built:
            if build.remark:
                fit.remarks.append(build.remark)
            if build.problem:
                problem = f"on {arch}, {name} {build.problem}"
                if launch.configs > 1:
                    problem += f", nor does any of its {launch.configs} configs"
                fit.problems.setdefault(name, problem)
        compiled = [(build.resources, launch.config) for launch, build in built if build.resources]
        is_sample = len(positions) > MOST_VARIANTS or built[0][0].configs > MOST_CONFIGS
        estimate = guessed or is_sample
        if compiled:
            template = Figure(
                phase=phase, kernel=name, target=arch, metric="", value=0, estimate=estimate
            )
            fit.figures.extend(_figures(template, compiled))
    return fit


def _figures(template: Figure, compiled: list[tuple[Resources, str | None]]) -> list[Figure]:
    """The worst of each figure over a kernel's variants and configs."""
    figures = []
    for metric, attribute, worse, says in (
        ("registers", "registers", "higher", ""),
        ("spills", "spills", "higher", ""),
        ("shared_memory", "shared_memory", "higher", ""),
        ("float64", "float64", "higher", "float64_line"),
        ("tensor_cores", "tensor_cores", "lower", "matrix_instruction"),
        ("access_width", "load_bits", "lower", ""),
        ("store_width", "store_bits", "lower", ""),
    ):
        worst = max if worse == "higher" else min
        resources, config = worst(compiled, key=lambda pair: getattr(pair[0], attribute))
        value, configs = getattr(resources, attribute), dict[str, float]()
        for used, name in compiled:
            own = getattr(used, attribute)
            configs[name or ""] = worst(own, configs.get(name or "", own))
        if value or not metric.endswith("_width"):  # a kernel may have no such access
            clauses = [getattr(resources, says, ""), f"with {config}" if config else ""]
            figures.append(
                replace(
                    template,
                    metric=metric,
                    value=value,
                    worse=worse,
                    config_count=len(configs),
                    configs=configs if len(set(configs.values())) > 1 else {},
                    slack=_REGISTER_SLACK if metric == "registers" else 0,
                    detail=", ".join(filter(None, clauses)),
                )
            )
    return figures
