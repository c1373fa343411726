"""What a survey must know of each loop in order to skip most of its trips."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from kernelgauge.engines.ptx.decode.flow import RegisterFlow
from kernelgauge.engines.ptx.decode.steps import DecodedStep, WordSlot
from kernelgauge.engines.ptx.dry.flops import arithmetic
from kernelgauge.engines.ptx.dry.graph import ControlGraph, NaturalLoop, is_guarded
from kernelgauge.engines.ptx.dry.roles import StepRoles, guard_of, is_comparison

# What these make of values that grow steadily does so too, until some comparison changes.
_LINEAR: Final = (
    *("add.u", "sub.u", "mul.lo", "mul.wide", "mad.lo", "shl.", "extend.64", "extend.32.u32"),
    *("selp.", "setp.", "min.", "max.", "combine.pred", "machine.move", "machine.negate"),
    *("machine.add_origins", "machine.select_origin", "machine.sign_of"),
)


@dataclass(frozen=True)
class CarriedValue:
    slot: WordSlot
    is_linear: bool
    is_float: bool  # It is forgotten when trips are skipped.
    writer: DecodedStep


@dataclass(frozen=True)
class LoopTraits:
    carried: list[CarriedValue]
    comparisons: dict[DecodedStep, bool]  # whether each is binding
    is_rough: bool


def _words(slots: Iterable[WordSlot]) -> set[int]:
    return {word for slot in slots for word in slot.words}


def _is_linear(step: DecodedStep) -> bool:
    is_logic = all(slot.bits == 1 for slot in (*step.results, *step.sources))
    return is_logic or step.handler.startswith(_LINEAR)


class LoopStudy:
    def __init__(
        self,
        graph: ControlGraph,
        roles: StepRoles,
        run: set[DecodedStep],
        ways: dict[int, list[set[int]]],
    ) -> None:
        """`run` has the steps that a survey runs, and `ways` those of each fork."""
        self._graph, self._roles, self._run, self._ways = graph, roles, run, ways

    def _live_at_header(self, loop: NaturalLoop) -> set[int]:
        """The words that a trip may read before it has written them."""
        graph, reads, writes = self._graph, {}, {}
        for number in loop.blocks:
            read, written = set[int](), set[int]()
            for step in graph.blocks[number]:
                inputs = self._roles.inputs(step) if step in self._run else []
                if step is graph.blocks[number][-1]:
                    inputs = [*inputs, *guard_of(step)]
                read |= _words(inputs) - written
                if not is_guarded(step):
                    written |= _words(step.results)
            reads[number], writes[number] = read, written
        is_growing = True
        while is_growing:
            is_growing = False
            for number in sorted(loop.blocks, reverse=True):
                for successor in loop.blocks.intersection(graph.successors[number]):
                    if new := reads[successor] - writes[number] - reads[number]:
                        reads[number] |= new
                        is_growing = True
        return reads[loop.header]

    def _downstream(self, steps: list[DecodedStep], words: set[int]) -> set[DecodedStep]:
        found: set[DecodedStep] = set()
        words, count = set(words), -1
        while len(found) > count:
            count = len(found)
            for step in steps:
                if step not in found and not words.isdisjoint(_words(self._roles.inputs(step))):
                    found.add(step)
                    words |= _words(step.results)
        return found

    def facts_of(self, loop: NaturalLoop) -> LoopTraits:
        graph, inputs = self._graph, self._roles.inputs
        steps = [step for step in graph.steps_in(loop.blocks) if step in self._run]
        flow, live = RegisterFlow(steps), self._live_at_header(loop)
        writers = {slot: step for step in steps for slot in step.results if slot.word in live}
        # A register that is also written in halves counts once.
        wide = _words(slot for slot in writers if slot.bits == 64)
        slots = [slot for slot in writers if slot.bits == 64 or slot.word not in wide]
        slots = list({slot.word: slot for slot in slots}.values())
        varying = self._downstream(steps, _words(slots))
        bent = {step for step in varying if not _is_linear(step)}
        carried = []
        for slot in slots:
            bending = bent & flow.upstream([slot], inputs)
            is_float = any(map(arithmetic, bending))
            carried.append(CarriedValue(slot, not bending, is_float, writers[slot]))
        deciding = flow.upstream((value.slot for value in carried if not value.is_float), inputs)
        forks, count = [fork for fork in self._ways if fork in loop.blocks], -1
        while len(deciding) > count:
            count = len(deciding)
            for fork in forks:
                leaves = not loop.blocks.issuperset(graph.successors[fork])
                between = graph.steps_in(loop.blocks & set.union(*self._ways[fork]))
                if leaves or not deciding.isdisjoint(between):
                    deciding |= flow.upstream(guard_of(graph.blocks[fork][-1]), inputs)
        comparisons = {step: step in deciding for step in steps if is_comparison(step)}
        return LoopTraits(carried, comparisons, is_rough=not bent.isdisjoint(deciding))
