"""Which registers can flow into which, whatever the order of the steps."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Final

from kernelgauge.engines.ptx.decode.atomics import UPDATES
from kernelgauge.engines.ptx.decode.steps import ZERO, DecodedStep, WordSlot
from kernelgauge.engines.ptx.records import OPERATION_SHIFT, AccessMode, InstructionFlag

ACCESSES: Final = ("machine.load", "machine.load_rows", "machine.store", "machine.atomic")
# A plain look at a location before one of these is only a guess, or a short cut.
_GUARDED_UPDATES: Final = [UPDATES.index(name) for name in ("min", "max", "and", "or", "cas")]
_LONGEST_CHAIN: Final = 8

Inputs = Callable[[DecodedStep], Iterable[WordSlot]]


def _values_used(step: DecodedStep) -> Iterable[WordSlot]:
    """What a result is computed from. A loaded value does not count as made of its address."""
    return () if step.handler in ACCESSES else step.sources


class RegisterFlow:
    def __init__(self, steps: Sequence[DecodedStep]) -> None:
        self.steps = steps
        self.writers: dict[int, list[DecodedStep]] = defaultdict(list)
        for step in steps:
            for slot in step.results:
                for word in slot.words:
                    self.writers[word].append(step)

    def upstream(
        self, slots: Iterable[WordSlot], inputs: Inputs = _values_used
    ) -> set[DecodedStep]:
        """The steps whose results can reach these registers."""
        pending = [word for slot in slots for word in slot.words]
        seen, steps = set(pending), set()
        while pending:
            for step in self.writers.get(pending.pop(), ()):
                if step not in steps:
                    steps.add(step)
                    words = {word for slot in inputs(step) for word in slot.words} - seen
                    seen |= words
                    pending += words
        return steps


def _place_of(step: DecodedStep, flow: RegisterFlow, constants: dict[int, int]) -> tuple[int, int]:
    """An address as a word and an offset, seen through copies and additions of constants."""
    word, offset = step.sources[0].word, step.immediate
    for _ in range(_LONGEST_CHAIN):
        writers = flow.writers.get(word, ())
        if len(writers) != 1 or writers[0].handler not in ("machine.move", "add.u32", "add.u64"):
            break
        base, *rest = writers[0].sources
        if rest and rest[0].word not in constants:
            break
        if writers[0].handler != "machine.move":
            offset += constants[rest[0].word]
        word = base.word
    if word in constants:
        word, offset = ZERO.word, offset + constants[word]
    return word, offset % (1 << 32)


def deciding_steps(flow: RegisterFlow, constants: dict[int, int]) -> set[DecodedStep]:
    """The steps whose results can decide a branch, directly or through a shared variable."""
    stored: dict[tuple[int, int], list[WordSlot]] = defaultdict(list)
    for step in flow.steps:
        if step.handler == "machine.store" and step.mode & AccessMode.IN_WINDOW:
            place = _place_of(step, flow, constants)
            if place[0] == ZERO.word:
                stored[place] += step.sources[2:]

    def inputs(step: DecodedStep) -> Iterable[WordSlot]:
        if step.handler == "machine.load" and step.mode & AccessMode.IN_WINDOW:
            return stored.get(_place_of(step, flow, constants), ())
        return _values_used(step)

    branches = [step for step in flow.steps if step.handler in ("machine.branch", "machine.exit")]
    guards = [WordSlot(step.guard, 1) for step in branches if step.flags & InstructionFlag.GUARDED]
    return flow.upstream(guards, inputs)


def mark_signals(flow: RegisterFlow, deciding: set[DecodedStep], constants: dict[int, int]) -> None:
    """Mark the reads by which threads may watch each other. Those are no race with an atomic."""
    updates = [step for step in flow.steps if step.handler == "machine.atomic"]
    kinds = {step: step.mode >> OPERATION_SHIFT & 0xFF for step in updates}
    used = {word for step in flow.steps for slot in step.sources for word in slot.words}
    for step in updates:
        is_arrival = kinds[step] >= UPDATES.index("arrive")
        if not is_arrival and any(slot.word in used for slot in step.results):
            step.mode |= AccessMode.OBSERVES
    swaps = [step for step in updates if kinds[step] == UPDATES.index("cas")]
    guesses = flow.upstream((step.sources[2] for step in swaps), _values_moved)
    guarded_places = {
        _place_of(step, flow, constants) for step in updates if kinds[step] in _GUARDED_UPDATES
    }
    has_fences = any(step.handler == "machine.fence" for step in flow.steps)
    for step in flow.steps:
        if step.handler != "machine.load" or step.statement is None:
            continue
        skips_cache = has_fences and not {"cg", "cv"}.isdisjoint(step.statement.modifiers)
        may_poll = step.mode & AccessMode.VOLATILE or skips_cache
        if step in deciding and may_poll:
            step.mode |= AccessMode.ATOMIC | AccessMode.OBSERVES
        elif step in guesses or (
            step in deciding and _place_of(step, flow, constants) in guarded_places
        ):
            step.mode |= AccessMode.FLAG


def _values_moved(step: DecodedStep) -> Iterable[WordSlot]:
    return step.sources if step.handler in ("machine.move", "machine.pack") else ()
