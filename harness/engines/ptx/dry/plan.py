"""Decides, once for a kernel, which steps a survey runs and how it guesses each branch."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Final
from weakref import WeakKeyDictionary

import numpy as np

from kernelgauge.engines.ptx.decode.flow import RegisterFlow
from kernelgauge.engines.ptx.decode.program import PtxProgram
from kernelgauge.engines.ptx.decode.special import Special
from kernelgauge.engines.ptx.decode.steps import DecodedStep, WordSlot
from kernelgauge.engines.ptx.dry.graph import ControlGraph
from kernelgauge.engines.ptx.dry.loops import LoopStudy
from kernelgauge.engines.ptx.dry.records import STEP_PLAN, StepFlag, WrapRole
from kernelgauge.engines.ptx.dry.roles import (
    StepRoles,
    guard_of,
    is_comparison,
    is_equality,
    may_be_global,
    may_be_local,
    place_of,
)
from kernelgauge.engines.ptx.records import AccessMode

_BLOCK_INDICES: Final = (*range(Special.BLOCK_INDEX, Special.GRID_SIZE), Special.MULTIPROCESSOR)
_SAME_FOR_ALL: Final = (
    *range(Special.BLOCK_SIZE, Special.BLOCK_INDEX),
    *range(Special.GRID_SIZE, Special.LANE_INDEX),
    Special.PARAMETERS,
)
_LARGEST_ELEMENT: Final = 16  # bytes


def _is_special(step: DecodedStep, kinds: Iterable[int]) -> bool:
    return step.handler == "machine.special" and step.mode in kinds


class KernelPlan:
    """The arrays are those of `native/dry/survey_plan.h`."""

    def __init__(self, program: PtxProgram) -> None:
        body = program.steps[: program.prologue_start]
        self.graph, self._roles = ControlGraph(body), StepRoles(program)
        self._flow = RegisterFlow(program.steps)
        self._ways = {fork: self.graph.ways(fork) for fork in self.graph.forks}
        self._accesses = {step for step in body if may_be_global(step)}
        self._local_stores = [
            step for step in body if step.handler == "machine.store" and may_be_local(step)
        ]
        if all(array.is_shared for array in program.arrays):
            self._local_stores = []
        guards = [slot for fork in self._ways for slot in guard_of(self.graph.blocks[fork][-1])]
        self._addressing = self._upstream(s for step in self._accesses for s in place_of(step))
        deciding = self._upstream([*guards, *(s for at in self._accesses for s in guard_of(at))])
        self.needed = self._addressing | deciding
        self.blocks_differ = any(_is_special(step, _BLOCK_INDICES) for step in deciding)
        self.steps = np.zeros(len(program.steps), STEP_PLAN)
        for step in self.needed | self._accesses:
            self.steps["role"][step.index] = self._roles.of(step)
        self._flag(self.needed, StepFlag.KEEPS_VALUES)
        self._flag((block[-1] for block in self.graph.blocks), StepFlag.ENDS_RUN)
        self._flag((step for step in body if step.handler == "machine.stop"), StepFlag.STOPS)
        self._flag(self._loads_of_products(body), StepFlag.LOADS_PRODUCT)
        self._plan_loops()
        self._plan_guesses()

    def _flag(self, steps: Iterable[DecodedStep], flag: StepFlag) -> None:
        self.steps["flags"][[step.index for step in steps]] |= int(flag)

    def _upstream(self, slots: Iterable[WordSlot]) -> set[DecodedStep]:
        """A value that is loaded from a thread's own arrays may come from any store to them."""
        steps = self._flow.upstream(slots, self._roles.inputs)
        if any(may_be_local(step) for step in steps):
            stored = (s for step in self._local_stores for s in (*step.sources, *guard_of(step)))
            steps |= {*self._local_stores, *self._flow.upstream(stored, self._roles.inputs)}
        return steps

    def _loads_of_products(self, body: Sequence[DecodedStep]) -> list[DecodedStep]:
        """The loads from shared and local memory, if an offset may be passed on through those."""
        in_arrays = [step for step in body if step.mode & AccessMode.IN_WINDOW]
        stores = (step for step in in_arrays if step.handler == "machine.store")
        stored = self._flow.upstream(slot for step in stores for slot in step.sources[2:])
        if {WrapRole.PRODUCT, WrapRole.LEFT_SHIFT}.isdisjoint(map(self._roles.of, stored)):
            return []
        return [step for step in in_arrays if step.handler == "machine.load"]

    def _plan_loops(self) -> None:
        graph = self.graph
        study = LoopStudy(graph, self._roles, self.needed | self._accesses, self._ways)
        numbers: dict[DecodedStep, int] = {}
        loops, carried, comparisons = [], list[tuple[int, ...]](), list[tuple[int, bool]]()
        self.moves_addresses: list[bool] = []  # for each loop
        for number, loop in enumerate(graph.loops, 1):
            facts = study.facts_of(loop)
            indices = [step.index for step in graph.steps_in(loop.blocks)]
            start = graph.blocks[loop.header][0].index
            extent = (int(self.steps["loop"][start]), indices[0], indices[-1], facts.is_rough)
            places = (len(carried), len(facts.carried), len(comparisons), len(facts.comparisons))
            loops.append((*extent, *places))
            self.steps["loop"][indices], self.steps["starts_loop"][start] = number, number
            for value in facts.carried:
                word, bits = value.slot
                traits = (bits == 64, value.is_linear, value.is_float)
                carried.append((word, *traits, value.writer.index))
            for step, is_binding in facts.comparisons.items():
                comparisons.append((numbers.setdefault(step, len(numbers) + 1), is_binding))
            writers = (value.writer for value in facts.carried)
            self.moves_addresses.append(not self._addressing.isdisjoint(writers))
        for step, number in numbers.items():
            self.steps["comparison"][step.index] = number
        signed = (step for step in numbers if ".s" in step.handler or is_equality(step))
        self._flag(signed, StepFlag.COMPARES_SIGNED)
        self.comparison_count = len(numbers)
        self.loops, self.carried = np.array(loops, np.uint32), np.array(carried, np.uint32)
        self.comparisons = np.array(comparisons, np.uint32)

    def _blocks_with(self, steps: set[DecodedStep]) -> set[int]:
        return {at for at, block in enumerate(self.graph.blocks) if not steps.isdisjoint(block)}

    def _steering_forks(self) -> set[int]:
        """The forks whose way decides whether an access is made, or where it goes."""
        found: set[int] = set()
        steering = self._accesses | self._addressing
        while True:
            blocks = self._blocks_with(steering)
            new = {
                fork
                for fork, ways in self._ways.items()
                if fork not in found and not all(map(blocks.isdisjoint, ways))
            }
            if not new:
                return found
            found |= new
            steering |= self._upstream(s for at in new for s in guard_of(self.graph.blocks[at][-1]))

    def _plan_guesses(self) -> None:
        """Leave a loop, or take the way that accesses memory, or else the shorter one."""
        graph, steering = self.graph, self._steering_forks()
        accessing = self._blocks_with(self._accesses)
        for fork, ways in self._ways.items():
            step = graph.blocks[fork][-1]
            plan = self.steps[step.index]
            inside = graph.loops[plan["loop"] - 1].blocks if plan["loop"] else None
            falls_accessing, jumps_accessing = (not accessing.isdisjoint(way) for way in ways)
            flags = StepFlag.STEERS_ACCESS if fork in steering else StepFlag(0)
            if inside is not None and not inside.issuperset(graph.successors[fork]):
                plan["leaves_loop"], jumps = plan["loop"], graph.successors[fork][0] in inside
            elif falls_accessing and jumps_accessing:
                flags, jumps = flags | StepFlag.GUESS_SPLITS, False
            elif falls_accessing or jumps_accessing:
                jumps = jumps_accessing
            else:
                jumps = step.handler == "machine.branch" and len(ways[1]) < len(ways[0])
            self._flag([step], flags | StepFlag.GUESS_JUMPS if jumps else flags)

    @cached_property
    def size_tests(self) -> list[DecodedStep]:
        """The branches that set the kernel's arguments against a bound, alike in all threads."""
        tests = []
        for fork in self._ways:
            step = self.graph.blocks[fork][-1]
            inputs = self._upstream(guard_of(step))
            specials = [each for each in inputs if each.handler == "machine.special"]
            is_uniform = all(each.mode in _SAME_FOR_ALL for each in specials)
            is_ordered = any(is_comparison(each) and not is_equality(each) for each in inputs)
            in_loop = any(self.steps["loop"][each.index] for each in inputs)
            if is_uniform and is_ordered and not in_loop:
                tests.append(step)
        return tests

    def has_only_narrow_terms(self, access: DecodedStep) -> bool:
        """Whether no term of the address but its 32-bit ones could reach far into a tensor."""
        steps = self._flow.upstream(place_of(access)[:1])
        for step in steps:
            if not any(slot.bits == 64 for slot in step.results) or step.parameter is not None:
                continue
            if step.handler.startswith(("mul.", "mad.", "shl.")):
                factor = self._roles.constant(step.sources[1])
                most = _LARGEST_ELEMENT.bit_length() if "shl" in step.handler else _LARGEST_ELEMENT
                if factor is None or factor > most:
                    return False
            elif len(self._flow.writers[step.results[0].word]) > 1:
                return False
        pointers = [step for step in steps if step.parameter is not None and step.mode & 3 == 3]
        return len(pointers) == 1


_PLANS: Final[WeakKeyDictionary[PtxProgram, KernelPlan]] = WeakKeyDictionary()


def plan_of(program: PtxProgram) -> KernelPlan:
    if program not in _PLANS:
        _PLANS[program] = KernelPlan(program)
    return _PLANS[program]
