"""Which steps' results can reach each step, along the kernel's branches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from kernelgauge.engines.ptx.decode.flow import RegisterFlow
from kernelgauge.engines.ptx.decode.steps import DecodedStep
from kernelgauge.engines.ptx.records import InstructionFlag

Node = TypeVar("Node")
_Writers = dict[int, frozenset[DecodedStep]]


def _blocks_of(steps: Sequence[DecodedStep]) -> dict[int, tuple[range, list[int]]]:
    """The basic blocks by their first steps, each with the blocks that may come next."""
    jumps = {
        step.index: step.target.step.index for step in steps if step.target and step.target.step
    }
    exits = {step.index for step in steps if step.handler == "machine.exit"}
    starts = sorted({0, len(steps), *jumps.values(), *(at + 1 for at in (*jumps, *exits))})
    blocks = {}
    for start, end in itertools.pairwise(starts):
        last = end - 1
        following = [jumps[last]] if last in jumps else []
        goes_on = steps[last].flags & InstructionFlag.GUARDED or not (following or last in exits)
        if goes_on and end < len(steps):
            following.append(end)
        blocks[start] = range(start, end), following
    return blocks


class ReachingWriters:
    """Most registers have one writer. Only the others have to be followed through the blocks."""

    def __init__(self, steps: Sequence[DecodedStep]) -> None:
        self._steps, self._writers = steps, RegisterFlow(steps).writers
        self._reaching: dict[tuple[DecodedStep, int], frozenset[DecodedStep]] = {}
        blocks = _blocks_of(steps)
        entering: dict[int, _Writers] = {0: {}}
        pending = {0}
        while pending:
            pending.remove(start := min(pending))
            block, following = blocks[start]
            leaving = self._pass_through(block, dict(entering[start]))
            for successor in following:
                if successor not in entering:
                    entering[successor] = dict(leaving)
                    pending.add(successor)
                elif _merge(entering[successor], leaving):
                    pending.add(successor)

    def _pass_through(self, block: range, live: _Writers) -> _Writers:
        for step in (self._steps[at] for at in block):
            for word in (word for slot in step.sources for word in slot.words):
                if word in live:
                    self._reaching[step, word] = live[word]
            for word in (word for slot in step.results for word in slot.words):
                if len(self._writers[word]) > 1:
                    kept = live.get(word, ()) if step.flags & InstructionFlag.GUARDED else ()
                    live[word] = frozenset((step, *kept))
        return live

    def of(self, step: DecodedStep, word: int) -> Iterable[DecodedStep]:
        """The steps that may have written a word which this step reads."""
        writers = self._writers.get(word, ())
        return self._reaching.get((step, word), ()) if len(writers) > 1 else writers


def _merge(known: _Writers, more: _Writers) -> bool:
    """Add `more` to `known`, and say whether that changed it."""
    has_changed = False
    for word, writers in more.items():
        old = known.get(word, frozenset())
        if writers is not old and not writers <= old:
            known[word], has_changed = old | writers, True
    return has_changed


def cycles_and_singles(
    nodes: Iterable[Node], inputs: Callable[[Node], Iterable[Node]]
) -> Iterator[list[Node]]:
    """The strongly connected components, each after those of its inputs. It is Tarjan's method."""
    lowest: dict[Node, float] = {}
    unfinished: list[Node] = []
    for root in nodes:
        path = [] if root in lowest else [(root, iter(inputs(root)), 0)]
        while path:
            node, remaining, depth = path[-1]
            if node not in lowest:
                lowest[node] = depth
                unfinished.append(node)
            for other in remaining:
                if other not in lowest:
                    path.append((other, iter(inputs(other)), len(unfinished)))
                    break
                lowest[node] = min(lowest[node], lowest[other])
            else:
                path.pop()
                if lowest[node] == depth:
                    component = unfinished[depth:]
                    del unfinished[depth:]
                    lowest.update(dict.fromkeys(component, float("inf")))
                    yield component
                else:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
