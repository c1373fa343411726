"""A kernel's basic blocks, its loops, and where the ways of each branch meet again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

from kernelgauge.engines.ptx.decode.steps import DecodedStep
from kernelgauge.engines.ptx.records import InstructionFlag

ENDINGS: Final = ("machine.branch", "machine.exit", "machine.stop")


def is_guarded(step: DecodedStep) -> bool:
    return bool(step.flags & int(InstructionFlag.GUARDED))


def _target_of(step: DecodedStep) -> int | None:
    return step.target.step.index if step.target and step.target.step else None


def _dominators(before: Sequence[Sequence[int]], order: Iterable[int], root: int) -> list[int]:
    """For each node, a bit for each node that lies on all ways to it from the root."""
    everything = (1 << len(before)) - 1
    found = [everything] * len(before)
    found[root], nodes, is_changing = 1 << root, [node for node in order if node != root], True
    while is_changing:
        is_changing = False
        for node in nodes:
            common = everything
            for earlier in before[node]:
                common &= found[earlier]
            if common | 1 << node != found[node]:
                found[node], is_changing = common | 1 << node, True
    return found


@dataclass(frozen=True, eq=False)
class NaturalLoop:
    header: int
    blocks: frozenset[int]


class ControlGraph:
    """Blocks are numbered in the order of their steps. The last, `end`, is empty."""

    def __init__(self, steps: Sequence[DecodedStep]) -> None:
        starts = {0, len(steps)}
        for step in steps:
            if step.handler in ENDINGS:
                starts |= {step.index + 1, _target_of(step) or 0}
        edges = sorted(starts)
        self.blocks = [steps[first:stop] for first, stop in pairwise(edges)]
        self.end = len(self.blocks)
        number_at = {start: number for number, start in enumerate(edges)}
        # Of a guarded step's two successors, the second is the one that it jumps to.
        self.successors: list[list[int]] = []
        for number, block in enumerate(self.blocks):
            last, target = block[-1], _target_of(block[-1])
            ways = [number + 1] if last.handler not in ENDINGS or is_guarded(last) else []
            if last.handler in ENDINGS:
                ways.append(self.end if target is None else number_at[target])
            self.successors.append(ways)
        self.successors.append([])
        self._live = self._reachable([0], self.successors, frozenset())
        self.predecessors: list[list[int]] = [[] for _ in self.successors]
        for number in self._live:
            for successor in self.successors[number]:
                self.predecessors[successor].append(number)
        self._followers = _dominators(self.successors, reversed(range(self.end)), self.end)
        self.loops = self._find_loops()

    @property
    def forks(self) -> list[int]:
        return [number for number in sorted(self._live) if len(self.successors[number]) == 2]

    @staticmethod
    def _reachable(
        starts: Iterable[int], edges: Sequence[Sequence[int]], barred: frozenset[int]
    ) -> set[int]:
        found: set[int] = set()
        pending = list(starts)
        while pending:
            if (number := pending.pop()) not in found and number not in barred:
                found.add(number)
                pending += edges[number]
        return found

    def ways(self, fork: int) -> list[set[int]]:
        """The blocks that may run after falling through, and after jumping, until both meet."""
        followers = self._followers[fork] & ~(1 << fork)
        ways = []
        for successor in self.successors[fork]:
            found: set[int] = set()
            pending = [successor]
            while pending:
                number = pending.pop()
                if number not in found and not followers >> number & 1:
                    found.add(number)
                    pending += self.successors[number] if number != fork else []
            ways.append(found)
        return ways

    def _find_loops(self) -> list[NaturalLoop]:
        """Outer loops come first."""
        dominators = _dominators(self.predecessors, sorted(self._live), 0)
        loops = []
        for header in sorted(self._live):
            latches = [at for at in self.predecessors[header] if dominators[at] >> header & 1]
            if latches:
                body = self._reachable(latches, self.predecessors, frozenset([header]))
                loops.append(NaturalLoop(header, frozenset({header, *body})))
        return sorted(loops, key=lambda loop: -len(loop.blocks))

    def steps_in(self, blocks: Iterable[int]) -> list[DecodedStep]:
        return [step for number in sorted(blocks) for step in self.blocks[number]]
