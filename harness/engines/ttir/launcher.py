"""Runs a grid: in batches, or one program at a time if they wait for one another."""

import math
from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from kernelgauge.engines.core.memory import Memory
from kernelgauge.engines.core.ordering import MOST_EPOCHS, Ordering, VectorClock
from kernelgauge.engines.core.records import Argument, LaunchOptions, LaunchStats, Resolver
from kernelgauge.engines.ttir.compiler import Compiler
from kernelgauge.engines.ttir.kernel import Kernel
from kernelgauge.engines.ttir.machine import Frame, Machine, Waiting, finish
from kernelgauge.engines.ttir.threads.confirm import Confirmer
from kernelgauge.engines.ttir.threads.watch import ThreadWatch
from kernelgauge.model import gpus
from kernelgauge.model.findings import Kind

# Elements of a batch's largest tensor. Fewer, and numpy's cost per call dominates; more, and the
# values fall out of the cache.
BATCH_ELEMENTS: Final = 1 << 17
# With a longer buffer than a tile's rows, numpy copies broadcast operands into it to join rows.
_BUFFER_ELEMENTS: Final = 1024

Start = Callable[[np.ndarray], Waiting]


def launch(
    kernel: Kernel,
    grid: Sequence[int],
    args: Sequence[Argument],
    resolve: Resolver | None = None,
    options: LaunchOptions | None = None,
    compiler: Compiler | None = None,
) -> LaunchStats:
    """Run every program. Raises KernelFault or Unsupported, with memory left half written.

    With no `compiler`, races between the threads of one program are not looked for.
    """
    options = options or LaunchOptions()
    machine = Machine(kernel.name, kernel.check_grid(grid), Memory(resolve), options, compiler)
    programs, confirmer = math.prod(machine.grid), None
    order = None
    if options.shuffle is not None:
        order = np.random.default_rng(options.shuffle).permutation(programs)
    elif options.audits and compiler:
        confirmer = Confirmer(kernel.pairs, compiler)
    try:
        with np.errstate(all="ignore"):
            np.setbufsize(_BUFFER_ELEMENTS)  # which `errstate` puts back
            arguments = kernel.bind(args, machine.memory, shared=options.audits and programs > 1)
            plan = kernel.observed_plan() if options.observer else kernel.plan(machine.memory)

            def start(ids: np.ndarray) -> Waiting:
                ids = ids if order is None else order[ids]
                threads = ThreadWatch(confirmer, ids) if confirmer else None
                return plan.body(Frame(machine, plan.slots.copy(), ids, threads), arguments)

            if kernel.flow.signals:
                take_turns(machine, start, programs)
            else:
                _run_batches(machine, start, programs, max(1, BATCH_ELEMENTS // plan.widest))
    finally:
        machine.memory.release()
        machine.trackers.clear()
    notes = []
    gave_up = machine.ordering is not None and machine.ordering.exhausted
    if gave_up:
        notes.append(
            f"Race checks were off for the end of a launch of {kernel.name}, once its programs "
            f"had synchronised {MOST_EPOCHS:,} times."
        )
    gaps = []
    if confirmer and confirmer.has_gaps:
        gave_up = True
        gaps.append(
            f"Races between threads were not ruled out in a launch of {kernel.name}: a program "
            "accessed the same elements again after more accesses than the emulator can track."
        )
    reached = frozenset().union(*(routine.lines for routine in machine.reached))
    return LaunchStats(
        lines_reached=reached,
        notes=tuple(notes),
        waived=tuple(machine.waived.values()),
        bounds_checked=True,
        races_checked=options.audits and not gave_up,
        race_gaps=tuple(gaps),
        call_lines=kernel.call_lines,
        modelled_dots=kernel.modelled_dots & reached,
        atomics=kernel.atomics & reached,
    )


def _run_batches(machine: Machine, start: Start, programs: int, size: int) -> None:
    for first in range(0, programs, size):
        machine.marking = False
        finish(start(np.arange(first, min(first + size, programs))))


def _most_resident(options: LaunchOptions) -> int:
    """How many programs this card, or a larger one, holds at once. The rest of a grid waits."""
    multiprocessors = max(options.multiprocessors, *gpus.MULTIPROCESSOR_COUNTS)
    return gpus.PROGRAMS_PER_MULTIPROCESSOR * multiprocessors


def take_turns(machine: Machine, start: Start, programs: int) -> None:
    """Each program runs until it ends or waits. More are started while any of them wait."""
    ordering = machine.ordering = Ordering()
    waiting: list[tuple[Waiting, VectorClock]] = []
    started, resident = 0, _most_resident(machine.options)
    while waiting or started < programs:
        newcomers = min(max(1, len(waiting)), programs - started, resident - len(waiting))
        places = range(started, started + newcomers)
        turns = [(start(np.array([place])), ordering.start(place)) for place in places]
        # Programs start in order, so one that waits is most likely waiting for a later one.
        turns += sorted(waiting, key=lambda turn: -turn[1].place)
        started, waiting, version, stuck = places.stop, [], machine.version, not newcomers
        for work, ordering.clock in turns:
            idle = next(work, None)
            if idle is not None:
                waiting.append((work, ordering.clock))
            stuck = stuck and bool(idle)
        if stuck and version == machine.version:
            what = "never ends: it waits for a value that no running program will write"
            raise machine.fault(Kind.HANG, machine.waiting_at, ordering.clock.place, what)
