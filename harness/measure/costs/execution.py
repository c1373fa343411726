"""How a call's launches use one card: its SMs, the main loops' pipelines, and instructions.

An autotuner picks the fastest config, so each kernel counts with its best config for each figure.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelgauge.bridge.targets import CodeProfile
from kernelgauge.engines.core.records import Survey
from kernelgauge.measure.costs.floor import LeastWork
from kernelgauge.measure.costs.plan import Figure
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.gpus import Gpu

# A launch takes about this long whatever it does, so less work than this needs no SM of its own.
_LAUNCH_SECONDS = 5e-6
# A pipeline matters in a loop of this many trips, that loads this share of the launch's bytes,
# in a kernel that has this share of the call's work.
_LEAST_TRIPS, _MAIN_SHARE = 4, 0.1
# An unrelated edit moves the compiler's schedule, and so the count of instructions, by this much.
_INSTRUCTION_SLACK = 0.05
# Instructions hide behind memory and the tensor cores while they take this share of the floor.
_HIDDEN_SHARE = 0.5
_FILL_SLACK = 0.05


@dataclass(frozen=True)
class ProfiledLaunch:
    survey: Survey
    profile: CodeProfile
    gpu: Gpu
    blocks_per_program: int  # `num_ctas`

    @cached_property
    def floor(self) -> float:
        traffic = self.survey.traffic.values()
        moved = sum(item.distinct_read + item.distinct_written for item in traffic)
        return LeastWork(moved, self.survey.dot_flops, self.survey.dot_bits).floor(self.gpu)

    @cached_property
    def instructions(self) -> float:
        """The instructions of all threads. A line that the survey lacks runs once a program."""
        if self.survey.instructions is not None:
            return self.survey.instructions
        programs, profile = self.survey.programs, self.profile
        runs = _by_number(self.survey.executions)
        total = sum(count * runs.get(line, programs) for line, count in profile.inside_loops)
        for line, count in profile.outside_loops:
            total += count * min(runs.get(line, programs), programs)
        return total * profile.threads

    @property
    def work(self) -> float:
        """The least seconds that the launch keeps the whole card busy."""
        return max(self.floor, self.instructions / self.gpu.issue_rate)

    @property
    def fill(self) -> float:
        """The share of the SMs that get a busy program, of those that it has work for."""
        survey, multiprocessors = self.survey, self.gpu.multiprocessors
        busy = survey.programs if survey.guessed else survey.parallelism
        wanted = multiprocessors * min(self.work / _LAUNCH_SECONDS, 1)
        return min(busy * self.blocks_per_program / max(wanted, 1), 1)

    @property
    def pipeline(self) -> int | None:
        """The depth of the main loop's pipeline, or None if the launch has no long loop."""
        runs, loaded = _by_number(self.survey.executions), _by_number(self.survey.loaded)
        depths = []
        for line, depth in self.profile.pipelines:
            is_long = runs.get(line, 0) >= _LEAST_TRIPS * self.survey.programs
            is_main = loaded.get(line, 0) >= _MAIN_SHARE * sum(loaded.values())
            if is_main and (is_long or self.survey.guessed):
                depths.append(depth)
        return max(depths, default=None)

    @property
    def tiling(self) -> tuple[int, ...]:
        trips = max(self.survey.executions.values(), default=0) / self.survey.programs
        accesses = self.profile.looped_accesses
        return self.survey.programs, self.profile.threads, round(trips), accesses


# A kernel's launches in one pass, once for each of its configs that fit.
Configs = Sequence[Sequence[ProfiledLaunch]]


def _by_number(by_line: Mapping[SourceLine, float]) -> dict[int, float]:
    """A cached binary may have been compiled from a copy of the file, so names are left out."""
    numbered: dict[int, float] = {}
    for source, value in by_line.items():
        numbered[source.line] = max(value, numbered.get(source.line, 0))
    return numbered


def _work(launches: Sequence[ProfiledLaunch]) -> float:
    return sum(launch.work for launch in launches)


def _fill(launches: Sequence[ProfiledLaunch]) -> float:
    """Each launch counts by its work, so a small one that ends a reduction hardly does."""
    return _work(launches) / sum(launch.work / launch.fill for launch in launches)


def _instructions(launches: Sequence[ProfiledLaunch]) -> float:
    return sum(launch.instructions for launch in launches)


def execution_figures(phase: str, gpu: Gpu, kernels: Mapping[str, Configs]) -> list[Figure]:
    return [
        _fill_figure(phase, gpu, kernels),
        _instruction_figure(phase, gpu, kernels),
        *_pipeline_figures(phase, gpu, kernels),
    ]


def _fill_figure(phase: str, gpu: Gpu, kernels: Mapping[str, Configs]) -> Figure:
    best = {name: max(configs, key=_fill) for name, configs in kernels.items()}
    launches = [(name, launch) for name, own in best.items() for launch in own]
    name, idlest = max(launches, key=lambda pair: pair[1].work * (1 / pair[1].fill - 1))
    programs, busy = idlest.survey.programs, round(idlest.survey.parallelism)
    detail = f"{name} has a grid of {programs:,} for {gpu.multiprocessors} SMs"
    if 2 * busy < programs:
        detail += f", with the work in about {busy:,} of them"
    return Figure(
        phase=phase,
        target=gpu.arch,
        metric="fill",
        value=round(_fill([launch for _, launch in launches]), 3),
        worse="lower",
        slack=_FILL_SLACK * min(map(_fill, best.values())),
        detail=detail,
    )


def _instruction_figure(phase: str, gpu: Gpu, kernels: Mapping[str, Configs]) -> Figure:
    best = {name: min(configs, key=_instructions) for name, configs in kernels.items()}
    launches = [launch for own in best.values() for launch in own]
    total = _instructions(launches)
    floor = sum(launch.floor for launch in launches) + _LAUNCH_SECONDS
    return Figure(
        phase=phase,
        target=gpu.arch,
        metric="instructions",
        value=round(total),
        estimate=True,
        slack=round(_INSTRUCTION_SLACK * total),
        error=round(sum(launch.instructions * launch.survey.error for launch in launches)),
        harmless=round(_HIDDEN_SHARE * floor * gpu.issue_rate),
        tiling=f"{zlib.crc32(repr(sorted(launch.tiling for launch in launches)).encode()):08x}",
        parts={name: round(_instructions(own)) for name, own in best.items()},
    )


def _pipeline_figures(phase: str, gpu: Gpu, kernels: Mapping[str, Configs]) -> list[Figure]:
    work = {name: min(map(_work, configs)) for name, configs in kernels.items()}
    figures = []
    for name, configs in kernels.items():
        largest = [max(launches, key=lambda launch: launch.work) for launches in configs]
        depth = max((launch.pipeline or 0 for launch in largest), default=0)
        if depth and work[name] >= _MAIN_SHARE * sum(work.values()):
            cause = largest[0].profile.unpipelined_by
            detail = f"no load overlaps the arithmetic, as with {cause}" if depth == 1 else ""
            figures.append(
                Figure(
                    phase=phase,
                    kernel=name,
                    target=gpu.arch,
                    metric="pipeline",
                    value=depth,
                    worse="lower",
                    detail=detail,
                )
            )
    return figures
