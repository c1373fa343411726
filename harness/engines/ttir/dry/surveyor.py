"""Runs a sample of a grid's programs, and scales what they do to the whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final
from weakref import WeakKeyDictionary

import numpy as np

from kernelgauge.engines.core.memory import Memory
from kernelgauge.engines.core.records import Argument, Pointer, Reach, Resolver, Survey
from kernelgauge.engines.core.sampling import GridSample
from kernelgauge.engines.core.traffic import INT32_MAX, traffic
from kernelgauge.engines.ttir.dry.accesses import CountedAccess
from kernelgauge.engines.ttir.dry.loops import BoundedWhile, SampledLoop
from kernelgauge.engines.ttir.dry.machine import SurveyMachine
from kernelgauge.engines.ttir.flow import ACCESSES, steering
from kernelgauge.engines.ttir.ir import Operation
from kernelgauge.engines.ttir.kernel import EFFECTS, Kernel
from kernelgauge.engines.ttir.machine import Effect, Frame, finish
from kernelgauge.engines.ttir.planner import EffectBuilder, Plan, Planner

_SAMPLE_ELEMENTS: Final = 1 << 18  # in the widest tensor of all sampled programs together
_SAMPLE_LIMITS: Final = (16, 2048)  # programs


def _nothing(op: Operation, planner: Planner) -> Effect:
    return lambda frame: None


_EFFECTS: Final[dict[str, EffectBuilder]] = {
    **EFFECTS,
    **dict.fromkeys(ACCESSES, CountedAccess),
    "scf.for": SampledLoop,
    "scf.while": BoundedWhile,
    "tt.assert": _nothing,
    "llvm.intr.assume": _nothing,
    "tt.print": _nothing,
}


@dataclass(frozen=True)
class _Outline:
    plan: Plan
    widest: int
    programs_differ: bool  # whether what a program does, and not just where, depends on its id
    follows_data: bool  # whether some address, mask or branch depends on a load


_OUTLINES: Final[WeakKeyDictionary[Kernel, _Outline]] = WeakKeyDictionary()


def _outline(kernel: Kernel) -> _Outline:
    if kernel not in _OUTLINES:
        flow = kernel.flow
        deciding = flow.upstream(steering(flow.operations))
        wanted = deciding | flow.upstream(op.operands[0] for op in flow.accesses)
        _OUTLINES[kernel] = _Outline(
            Planner(flow, _EFFECTS, splits_int32=False, wanted=wanted).plan(),
            max((value.type.size for value in wanted), default=1),
            any(value.op and value.op.name == "tt.get_program_id" for value in deciding),
            any(value.op and value.op.name in ACCESSES for value in wanted),
        )
    return _OUTLINES[kernel]


def _run(kernel: Kernel, machine: SurveyMachine, args: Sequence[Argument]) -> None:
    plan = _outline(kernel).plan
    with np.errstate(all="ignore"):
        arguments = kernel.bind(args, machine.memory, shared=True)
        finish(plan.body(Frame(machine, plan.slots.copy(), machine.ids), arguments))
    machine.memory.release()


def reach(
    kernel: Kernel, grid: Sequence[int], args: Sequence[Argument], resolve: Resolver | None = None
) -> Reach:
    """A quick survey of the grid's corners and the ends of loops. It raises as `survey` does."""
    grid = kernel.check_grid(grid)
    if not math.prod(grid):
        return Reach()
    sample = GridSample(grid, _SAMPLE_LIMITS[0])
    machine = SurveyMachine(
        kernel,
        grid,
        Memory(resolve),
        sample.ids,
        sample.weights,
        follows_data=_outline(kernel).follows_data,
        ends_only=True,
    )
    _run(kernel, machine, args)
    limits = kernel.grid_limits.programs
    return Reach(
        machine.largest_int32 / INT32_MAX,
        max(extent / limit for extent, limit in zip(grid, limits, strict=True)),
        frozenset(machine.uniform_branches),
        tuple(machine.unchecked),
    )


def survey(
    kernel: Kernel, grid: Sequence[int], args: Sequence[Argument], resolve: Resolver | None = None
) -> Survey:
    """What a launch would move and compute. Buffers need no data, and none is written.

    Raises KernelFault for a grid that is too large, an int32 overflow that matters, and an access
    out of bounds or a division by zero that depends on no data.
    """
    grid = kernel.check_grid(grid)
    programs = math.prod(grid)
    if not programs:
        return Survey(0, {}, 0, 0, exact=True)
    outline, memory = _outline(kernel), Memory(resolve)
    least, most = _SAMPLE_LIMITS
    sample = GridSample(grid, min(max(_SAMPLE_ELEMENTS // outline.widest, least), most))
    machine = SurveyMachine(
        kernel, grid, memory, sample.ids, sample.weights, follows_data=outline.follows_data
    )
    _run(kernel, machine, args)
    given = memory.regions[1 : 1 + sum(isinstance(arg, Pointer) for arg in args)]
    moved = machine.loads.by_program + machine.stores.by_program
    busiest = (moved / sample.weights).max()
    return Survey(
        programs,
        traffic(machine.loads, machine.stores, given),
        *machine.flops(),
        exact=not machine.estimated
        and (len(sample.ids) == programs or not outline.programs_differ),
        guessed=machine.guessed,
        unchecked=tuple(machine.unchecked),
        error=1.0 if machine.trips_guessed else sample.error_of(moved),
        parallelism=float(moved.sum() / busiest) if busiest else programs,
        dot_bits=machine.dot_bits(),
        executions=machine.executions(),
        loaded=dict(machine.loads.by_line),
    )
