"""Which code a call runs at some size, found by a dry run."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from kernelgauge import bridge
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.errors import KernelFault, Unsupported


def launch_names(kernel: str, configs: tuple[str, ...]) -> set[str]:
    return {kernel, *(f"{kernel} with {config}" for config in configs)}


@dataclass
class CodeRun:
    """The launches and lines that a call runs, named as messages name them."""

    launches: set[str] = field(default_factory=set)  # kernels, and each with each of its configs
    lines: set[str] = field(default_factory=set)  # those that compute floats or touch memory
    # The wrapper was given made-up values, and may run other code on real ones.
    guessed: bool = False

    @property
    def parts(self) -> set[str]:
        return self.launches | self.lines


def code_run(plan: DryRunPlan) -> CodeRun:
    """Collect the code that the plan's call runs, up to the point where the dry run stops."""
    found = CodeRun()

    def on_launch(_: str, launch: bridge.DryLaunch) -> None:
        found.launches |= launch_names(launch.name, tuple(label for label, _ in launch.configs))
        with contextlib.suppress(Unsupported):
            lines = launch.kernel.data_lines
            found.lines |= {f"{Path(line.file).name}:{line.line}" for line in lines}

    def attempt(plan: DryRunPlan) -> None:
        tracer = Tracer(plan, on_launch, records=True)
        try:
            tracer.trace()
        finally:
            for phase in tracer.passes.values():
                found.lines |= {operator.line for operator in phase.torch_ops if operator.line}
                found.guessed |= phase.guessed

    with contextlib.suppress(Unsupported, KernelFault, *bridge.COMPILE_ERRORS):
        plan.guessing(attempt)
    return found
