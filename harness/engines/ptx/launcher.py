"""Runs one launch on the native machine."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgauge.engines.core.records import Argument, LaunchOptions, LaunchStats, Resolver
from kernelgauge.engines.ptx import printing, records
from kernelgauge.engines.ptx.faults import KINDS, FaultWording
from kernelgauge.engines.ptx.kernel import PtxKernel
from kernelgauge.engines.ptx.library import native_machine
from kernelgauge.engines.ptx.records import LaunchOutcome, LaunchSetup, Problem
from kernelgauge.engines.ptx.shapes import LaunchShape
from kernelgauge.engines.ptx.tensors import ExactHooks, LaunchTensors
from kernelgauge.model import gpus
from kernelgauge.model.errors import KernelFault, NoMemory
from kernelgauge.model.findings import Kind, SourceLine


@dataclass(frozen=True)
class PtxLaunch:
    stats: LaunchStats
    thread_instructions: int  # that the machine ran, apart from any pass that it undid
    reached: np.ndarray  # whether each of the program's steps ran


def launch(
    kernel: PtxKernel,
    shape: LaunchShape,
    args: Sequence[Argument],
    resolve: Resolver | None,
    options: LaunchOptions,
    exact: ExactHooks | None = None,
) -> PtxLaunch:
    """Run every block. Raises KernelFault or Unsupported, with memory left half written."""
    shape.check(kernel, options.multiprocessors)
    tensors = LaunchTensors(kernel, args, resolve, exact)
    with machine_for(kernel, shape, tensors, options, exact) as (machine, reached):
        outcome = LaunchOutcome()
        while not native_machine().ptx_advance(machine, outcome):
            pass  # Python handles its signals here.
        waived = _conclude(outcome, FaultWording(kernel, shape, tensors), tensors, options)
    checks_races = options.audits and exact is None
    stats = _stats_of(kernel, reached, waived, checks_races, outcome.has_race_gap)
    return PtxLaunch(stats, outcome.thread_instructions, reached != 0)


@contextlib.contextmanager
def machine_for(
    kernel: PtxKernel,
    shape: LaunchShape,
    tensors: LaunchTensors,
    options: LaunchOptions,
    exact: ExactHooks | None = None,
) -> Iterator[tuple[int, np.ndarray]]:
    """The address of a native launch that has not begun, and a mark for each step that runs."""
    library, program = native_machine(), kernel.program
    reached = np.zeros(len(program.steps), np.uint8)
    # The setup has only the addresses of these arrays.
    arrays = {
        "instructions": program.instructions,
        "constants": program.constants if exact is None else exact.constants,
        "arrays": _array_layouts(kernel, shape),
        "comparisons": program.comparisons,
        "parameter_regions": tensors.parameter_regions,
        "reached": reached,
    }
    if options.shuffle is not None:
        arrays["block_order"] = _shuffled_blocks(kernel, shape, options)
    setup = _setup_of(kernel, shape, options, tensors, exact)
    for name, array in arrays.items():
        setattr(setup, name, array.ctypes.data)
    machine = library.ptx_create(setup)
    if not machine:
        raise NoMemory(f"there is too little memory to emulate {kernel.name}")
    try:
        tensors.attach(machine)
        yield machine, reached
    finally:
        library.ptx_destroy(machine)
        tensors.memory.release()


def _array_layouts(kernel: PtxKernel, shape: LaunchShape) -> np.ndarray:
    layouts = [
        (shape.dynamic_shared_bytes if array.size is None else array.size, array.is_shared)
        for array in kernel.program.arrays
    ]
    return np.array(layouts, np.uint32)


def _most_resident(kernel: PtxKernel, shape: LaunchShape, options: LaunchOptions) -> int:
    """How many blocks this card, or a larger one, holds at once. The rest of a grid waits."""
    multiprocessors = max(options.multiprocessors, *gpus.MULTIPROCESSOR_COUNTS)
    return multiprocessors * shape.blocks_per_multiprocessor(kernel)


def _shuffled_blocks(kernel: PtxKernel, shape: LaunchShape, options: LaunchOptions) -> np.ndarray:
    """A card starts blocks in waves, and those that wait for earlier ones rely on that."""
    order = np.arange(shape.blocks, dtype=np.uint32)
    generator, wave = np.random.default_rng(options.shuffle), _most_resident(kernel, shape, options)
    for first in range(0, shape.blocks, wave):
        generator.shuffle(order[first : first + wave])
    return order


def _setup_of(
    kernel: PtxKernel,
    shape: LaunchShape,
    options: LaunchOptions,
    tensors: LaunchTensors,
    exact: ExactHooks | None,
) -> LaunchSetup:
    program = kernel.program
    return LaunchSetup(
        instruction_count=len(program.instructions),
        prologue_start=program.prologue_start,
        word_count=program.word_count,
        constant_count=len(program.constants),
        array_count=len(program.arrays),
        comparison_count=len(program.comparisons),
        grid=tuple(shape.grid),
        block=tuple(shape.block),
        block_count=shape.blocks,
        shuffle=0 if options.shuffle is None else 2 * options.shuffle + 1,
        most_resident=_most_resident(kernel, shape, options),
        multiprocessors=max(options.multiprocessors, 1),
        dynamic_shared_bytes=shape.dynamic_shared_bytes,
        parameters_address=tensors.parameters.ctypes.data,
        grid_workspace=tensors.add_grid_workspace() if shape.cooperative else 0,
        checks_races=options.audits and exact is None,
        sums_as_the_card=options.exact_dot,
        waived=sum(1 << problem for problem, kind in KINDS.items() if kind in options.waived),
        logs_reads=options.reads is not None,
        logs_writes=options.writes is not None,
        exact=exact.state if exact else None,
        resolve=records.RESOLVE(tensors.resolve),
    )


def _conclude(
    outcome: LaunchOutcome, wording: FaultWording, tensors: LaunchTensors, options: LaunchOptions
) -> tuple[KernelFault, ...]:
    """Pass on what the machine has gathered. Raise its fault, or return those that are waived."""
    for record in records.copy_of_records(outcome.prints, outcome.print_count, records.PRINT):
        arguments = record["arguments"].tobytes()
        sys.stdout.write(printing.text_of(int(record["format"]), arguments, tensors.string_at))
    if outcome.fault.problem != Problem.NONE:
        raise wording.error_of(outcome.fault)
    runs = records.copy_of_records(outcome.touched, outcome.touched_count, records.TOUCHED_RUN)
    for log, writes in ((options.reads, False), (options.writes, True)):
        if log is not None:
            log.extend(tensors.touched(runs, writes=writes))
    waived: dict[tuple[Kind, SourceLine | None], KernelFault] = {}
    for at in range(outcome.waived_count):
        fault = wording.fault_of(outcome.waived[at])
        waived.setdefault((fault.kind, fault.source), fault)
    return tuple(waived.values())


def _stats_of(
    kernel: PtxKernel,
    reached: np.ndarray,
    waived: tuple[KernelFault, ...],
    checks_races: bool,
    has_race_gap: bool,
) -> LaunchStats:
    lines, numbers = kernel.line_numbers
    lines_reached = [lines[at] for at in np.flatnonzero(np.bincount(numbers[reached != 0]))]
    atomics = [lines[numbers[at]] for at in kernel.atomics if reached[at]]
    gap = (
        f"Races were not ruled out in a launch of {kernel.name}: it made more accesses that need "
        "ordering than the emulator can track."
    )
    return LaunchStats(
        lines_reached=kernel.lines & frozenset(lines_reached),
        waived=waived,
        bounds_checked=True,
        races_checked=checks_races and not has_race_gap,
        race_gaps=(gap,) if checks_races and has_race_gap else (),
        call_lines=kernel.program.call_lines - kernel.lines,
        atomics=frozenset(filter(None, atomics)),
    )
