"""Find a kernel's sums: the narrow roundings that build up, and the products that are added up.

The compiler unrolls loops, and reductions go through shuffles and shared memory. So a sum is either
a cycle or a long chain of additions, whose terms may be moved, packed, cast and stored on the way.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

import numpy as np

from kernelgauge.engines.ptx.decode.compute.forms import FloatFormat
from kernelgauge.engines.ptx.decode.flow import ACCESSES
from kernelgauge.engines.ptx.decode.program import PtxProgram
from kernelgauge.engines.ptx.decode.steps import DecodedStep, WordSlot
from kernelgauge.engines.ptx.exact.dataflow import ReachingWriters, cycles_and_singles
from kernelgauge.engines.ptx.records import ARRAY_SHIFT

_ACCUMULATES, _IS_SUMMED = 1, 2  # `Role` in `native/exact/run.h`
_LONG_CHAIN: Final = 4  # additions in a row. A formula has fewer, and a warp's reduction has 5.
_NARROW: Final = (FloatFormat.F16, FloatFormat.BF16)
# An address stays within its tensor or its array as it goes through these.
_OFFSETTING: Final = ("add.", "sub.", "and.", "or.", "xor.", "selp.", "extend.", "machine.move")

_Place = tuple[str, int]
"""An array, or the tensor of a parameter."""
_Node = DecodedStep | _Place


def _float_operation(step: DecodedStep) -> str | None:
    """Such as "add", "fma" or "cvt". None if the step only handles bits."""
    name, _, rest = step.handler.partition(".")
    if name == "float":
        return rest
    is_product = step.handler in ("mma.floats", "mma.quads")
    return name if is_product or "f32" in rest.split(".") else None


class _SumGraph:
    def __init__(self, program: PtxProgram) -> None:
        self._steps = program.steps
        self._writers = ReachingWriters(program.steps)
        self._constants = dict(program.constants[["word", "bits"]].tolist())
        self._array_count = len(program.arrays)
        self._places = self._places_by_step()

    def _made_by(self, step: DecodedStep, slots: Iterable[WordSlot]) -> list[DecodedStep]:
        words = (word for slot in slots if slot.bits > 1 for word in slot.words)
        return [writer for word in words for writer in self._writers.of(step, word)]

    def _is_constant(self, step: DecodedStep, slot: WordSlot) -> bool:
        """Inline assembly moves its constants into registers first."""
        return all(
            writer.handler == "machine.move" and writer.sources[0].word in self._constants
            for writer in self._made_by(step, [slot])
        )

    def _address_parts(self, step: DecodedStep) -> Sequence[WordSlot]:
        if step.handler.startswith("mad."):
            return step.sources[2:]
        return step.sources if step.handler.startswith(_OFFSETTING) else ()

    def _arrays_among(self, slots: Iterable[WordSlot]) -> set[_Place]:
        starts = (self._constants.get(slot.word, 0) + (1 << ARRAY_SHIFT - 1) for slot in slots)
        numbers = (start >> ARRAY_SHIFT for start in starts)
        return {("array", number) for number in numbers if 0 < number <= self._array_count}

    def _places_by_step(self) -> dict[DecodedStep, set[_Place]]:
        """Where the result of each step may point to."""

        def inputs(step: DecodedStep) -> list[DecodedStep]:
            return self._made_by(step, self._address_parts(step))

        places: dict[DecodedStep, set[_Place]] = {}
        for component in cycles_and_singles(self._steps, inputs):
            found: set[_Place] = set()
            for step in component:
                found.update(*(places.get(source, ()) for source in inputs(step)))
                if step.parameter is not None and step.results[0].bits == 64:
                    found.add(("parameter", step.parameter))
                found |= self._arrays_among(self._address_parts(step))
            places.update(dict.fromkeys(component, found))
        return places

    def _accessed_by(self, step: DecodedStep) -> set[_Place]:
        address = step.sources[:1]
        pointed_to = (self._places[writer] for writer in self._made_by(step, address))
        return self._arrays_among(address).union(*pointed_to)

    def _varying(self, step: DecodedStep, slots: Iterable[WordSlot]) -> list[WordSlot]:
        return [slot for slot in slots if not self._is_constant(step, slot)]

    def multiplies(self, step: DecodedStep) -> bool:
        """Whether it multiplies two variables. An sm80 adds bfloat16 with an `fma` by 1."""
        is_product = _float_operation(step) in ("mul", "fma")
        return is_product and len(self._varying(step, step.sources[:2])) == 2

    def adds(self, step: DecodedStep) -> bool:
        operation = _float_operation(step)
        if operation == "fma":
            return not self._is_constant(step, step.sources[2])
        if operation in ("add", "sub"):
            return len(self._varying(step, step.sources)) == 2
        return operation == "mma"

    def rounds_a_sum(self, step: DecodedStep) -> bool:
        operation = _float_operation(step)
        if operation is None or step.mode & 0xFF not in _NARROW:
            return False
        return any(
            map(self.adds, self._made_by(step, step.sources) if operation == "cvt" else [step])
        )

    def values_in(self, step: DecodedStep) -> list[DecodedStep]:
        """What a step computes from. A product's operand is narrow for that product alone."""
        if step.handler in ACCESSES:
            return []
        is_product = _float_operation(step) == "mma"
        return self._made_by(
            step, step.sources[-len(step.results) :] if is_product else step.sources
        )

    def terms(self) -> dict[_Node, list[_Node]]:
        """For each step and each place in memory, what it may pass on as a term of a sum."""
        terms: dict[_Node, list[_Node]] = defaultdict(list)
        for step in self._steps:
            operation = _float_operation(step)
            if step.handler == "machine.store":
                for place in self._accessed_by(step):
                    terms[place] += self._made_by(step, step.sources[2:])
            elif step.handler == "machine.atomic":  # A compare-and-swap gives what one has stored.
                terms[step] += self._made_by(step, step.sources[3:])
            elif step.handler in ACCESSES:
                terms[step] += self._accessed_by(step)
            elif operation == "fma" and self.multiplies(step):
                terms[step] += self._made_by(step, step.sources[2:])
            elif operation in (None, "add", "sub", "fma", "mma", "neg", "cvt"):
                terms[step] += self.values_in(step)
        return terms


def _is_cycle(component: Sequence[_Node], inputs: Iterable[_Node]) -> bool:
    """`inputs` are those of its first node."""
    return len(component) > 1 or component[0] in inputs


def _on_long_chains(
    terms: Mapping[_Node, list[_Node]],
    components: Sequence[list[_Node]],
    counts: Callable[[DecodedStep], bool],
) -> set[_Node]:
    """The nodes through which a path leads that has many steps that count."""
    weights: list[float] = []
    for component in components:
        count = sum(isinstance(node, DecodedStep) and counts(node) for node in component)
        is_cycle = _is_cycle(component, terms.get(component[0], ()))
        weights.append(math.inf if count and is_cycle else count)
    numbers = {node: at for at, component in enumerate(components) for node in component}
    inputs = [
        {numbers[term] for node in component for term in terms.get(node, ())} - {at}
        for at, component in enumerate(components)
    ]
    up_to: list[float] = []
    for weight, earlier in zip(weights, inputs, strict=True):
        up_to.append(weight + max((up_to[at] for at in earlier), default=0))
    after = len(components) * [0.0]
    for at in reversed(range(len(components))):
        for other in inputs[at]:
            after[other] = max(after[other], weights[at] + after[at])
    return {node for node, at in numbers.items() if up_to[at] + after[at] >= _LONG_CHAIN}


def roles_of(program: PtxProgram) -> np.ndarray:
    """The bits of `Role` for each step."""
    graph, roles = _SumGraph(program), np.zeros(len(program.steps), np.uint8)
    for cycle in cycles_and_singles(program.steps, graph.values_in):
        if _is_cycle(cycle, graph.values_in(cycle[0])):
            roles[[step.index for step in cycle]] = _ACCUMULATES
    terms = dict(graph.terms())
    nodes: Sequence[_Node] = program.steps
    components = list(cycles_and_singles(nodes, lambda node: terms.get(node, ())))
    narrow_sums = _on_long_chains(terms, components, graph.rounds_a_sum)
    sums = _on_long_chains(terms, components, graph.adds)
    for step in program.steps:
        if step in narrow_sums and graph.rounds_a_sum(step):
            roles[step.index] |= _ACCUMULATES
        if step in sums and graph.multiplies(step):
            roles[step.index] |= _IS_SUMMED
    return roles
