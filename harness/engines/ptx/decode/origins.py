"""Adds the steps that follow each pointer's origin, so that an access is held to its own tensor.

Only a 64-bit register that can reach an address gets a word for its origin. `native/areas.h` says
how origins add up.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

from kernelgauge.engines.ptx.decode.flow import RegisterFlow
from kernelgauge.engines.ptx.decode.steps import ZERO, DecodedStep, KernelDraft, WordSlot
from kernelgauge.engines.ptx.records import AccessMode, InstructionFlag

_ROOTS: Final = ("machine.load", "machine.atomic", "machine.address")
_SIGNS: Final = {"add": 1, "sub": -1}
_ALIGNING_MASK: Final = 0xFFFF_FFFF


class _Origins:
    def __init__(self, draft: KernelDraft, flow: RegisterFlow) -> None:
        self._draft = draft
        self._constants = dict(draft.constants)
        addresses = [step.sources[at] for step in draft.steps for at in step.addresses]
        self.steps = flow.upstream(addresses, self.carried)
        self._words: dict[int, WordSlot] = {}
        # A register has an origin only if some root flows into it.
        is_growing = True
        ordered = [step for step in flow.steps if step in self.steps]
        while is_growing:
            count = len(self._words)
            for step in ordered:
                if _is_root(step) or any(slot.word in self._words for slot in self.carried(step)):
                    for slot in step.results:
                        if slot.bits == 64 and slot.word not in self._words:
                            self._words[slot.word] = draft.new_slot(32)
            is_growing = len(self._words) > count

    def of(self, slot: WordSlot) -> WordSlot:
        return self._words.get(slot.word, ZERO) if slot.bits == 64 else ZERO

    def carried(self, step: DecodedStep) -> list[WordSlot]:
        """The sources whose origins make up that of the step's result."""
        if len(step.results) != 1 or step.results[0].bits != 64:
            return []
        opcode, sources = step.handler.partition(".")[0], step.sources
        if opcode in ("add", "sub", "selp"):
            sources = sources[:2]
        elif opcode == "mad" and ".hi" not in step.handler:
            sources = sources[2:3]
        elif opcode in ("and", "or") and len(sources) == 2:
            # Aligning a pointer with a constant keeps its high word, and so its origin.
            high = self._constants.get(sources[1].word + 1)
            sources = sources[:1] if high == (_ALIGNING_MASK if opcode == "and" else 0) else []
        elif step.handler != "machine.move" or len(sources) != 1:
            return []
        return sources

    def followers(self, step: DecodedStep) -> Iterable[DecodedStep]:
        """The steps that set the origins of this step's results."""
        for result in step.results:
            if (origin := self.of(result)) == ZERO:
                continue
            flags = step.flags & (InstructionFlag.GUARDED | InstructionFlag.NEGATED)
            follower = DecodedStep(
                "machine.add_origins", [origin], [], 0, 0, int(flags), step.guard
            )
            follower.statement, follower.source = step.statement, step.source
            carried = [self.of(slot) for slot in self.carried(step)]
            opcode = step.handler.partition(".")[0]
            if step.parameter is not None:
                handler = "machine.find_parameter_origin"
                yield replace(follower, handler=handler, sources=[result], immediate=step.parameter)
            elif _is_root(step):
                yield replace(follower, handler="machine.find_origin", sources=[result])
            elif opcode == "selp":
                sources = [*carried, step.sources[2]]
                yield replace(follower, handler="machine.select_origin", sources=sources)
            else:
                sources = [*carried, ZERO, ZERO][:2]
                yield replace(follower, sources=sources, immediate=_SIGNS.get(opcode, 1))


def _is_root(step: DecodedStep) -> bool:
    """Whether the step makes a pointer from nothing whose origin is followed."""
    joins_words = step.handler == "machine.move" and len(step.sources) == 2
    is_generic_array = step.statement is not None and step.statement.opcode == "cvta"
    return step.handler in _ROOTS or (joins_words and not is_generic_array)


def follow_origins(draft: KernelDraft, flow: RegisterFlow) -> frozenset[int] | None:
    """Returns the offsets of the parameters that a store may go through, or None for any."""
    origins = _Origins(draft, flow)
    stores = [step for step in draft.steps if step.addresses and step.mode & AccessMode.WRITES]
    feeding = flow.upstream((step.sources[0] for step in stores), origins.carried)
    for steps in (draft.prologue, draft.steps):
        followed = []
        for step in steps:
            for at in step.addresses:
                step.sources[at + 1] = origins.of(step.sources[at])
            followed += [step, *origins.followers(step)]
        steps[:] = followed
    for step in feeding:
        is_wide = any(slot.bits == 64 for slot in step.sources)
        is_opaque = _is_root(step) or (is_wide and not origins.carried(step))
        if is_opaque and step.parameter is None and not step.handler.startswith(("shl", "mul")):
            return None
    return frozenset(step.parameter for step in feeding if step.parameter is not None)
