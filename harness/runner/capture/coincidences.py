"""Sizes that the calls left unvaried by chance: a batch of one, or the sides of a square.

The calls cannot tell chance from need, so each guess is tried. Sizes get a param of their own if
the op is as right with them changed as it was before. If not, the file says how it fails.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from kernelgauge.model.case import Case
from kernelgauge.runner.capture.draft import Draft, Extent
from kernelgauge.runner.capture.inference import Axis, Guesses, Infer
from kernelgauge.runner.capture.trying import Trying, outcome

_MOST_GUESSES: Final = 16  # about one param

Axes = tuple[Axis, ...]


def _batches(draft: Draft) -> Iterator[Axes]:
    """If the first tensor's first size was always 1: those that may move with it."""
    ones = [path for path, shape in draft.shapes.items() if shape[:1] == [Extent()]]
    ranks = {path: len(shape) for path, shape in draft.shapes.items()}
    if ones and ones[0] == next(iter(ranks)):
        same = [path for path in ones if ranks[path] >= ranks[ones[0]]]
        guesses = ones, [path for path in ones if ranks[path] > 1], same, ones[:1]
        yield from dict.fromkeys(tuple((path, 0) for path in paths) for paths in guesses if paths)


def _sides(draft: Draft, name: str) -> Iterator[Axes]:
    """If a tensor has this param twice: ways to tell the two apart in all tensors."""
    axes = defaultdict(list)
    for path, shape in draft.shapes.items():
        for at in (at for at, one in enumerate(shape) if one == Extent((name,))):
            axes[path].append((path, at))
    if any(len(own) > 1 for own in axes.values()):
        first = next(iter(axes.values()))[0]
        options = [[*reversed(own), None][: max(len(own), 2)] for own in axes.values()]
        guesses = (tuple(filter(None, one)) for one in itertools.product(*options))
        yield from itertools.islice((one for one in guesses if first not in one), _MOST_GUESSES)


def _old_names(old: Draft, new: Draft) -> dict[str, str]:
    """For each size in the new draft, the one that it comes from. Either may have been renamed."""
    pairs = (
        one for path in old.shapes for one in zip(new.shapes[path], old.shapes[path], strict=True)
    )
    return dict(names for now, was in pairs for names in zip(now.names, was.names, strict=False))


def _try(trying: Trying, draft: Draft, axes: Axes) -> str | None:
    """None if the op takes the new param. Else how it goes wrong, or nothing if it raises."""
    old, small = trying.draft, (trying.accepted or [trying.seen])[0]
    new = trying.other(
        replace(draft, kernel=old.kernel, mutates=old.mutates, clobbers=old.clobbers)
    )
    was, (path, at) = _old_names(old, draft), axes[0]
    [added] = draft.shapes[path][at].names
    same = {name: small.get(was.get(name, name), seen) for name, seen in new.seen.items()}
    same |= {} if added in was else {added: 1}
    sides = [name for name in was if was[name] == was.get(added)] or [added]
    changed = [same | {name: 2 * same[name]} for name in sides]
    if any(map(new.refusal, changed)):
        return ""
    before = {one.kind for one in new.findings(Case(same, new.dtype))}
    after = (one for params in changed for one in new.findings(Case(params, new.dtype)))
    return next((outcome(one) for one in after if one.kind not in before), None)


def separable(trying: Trying, infer: Infer, known: Guesses) -> tuple[list[Axes], list[str]]:
    """The sets of axes that can have a param of their own, and a sentence on each that cannot."""
    draft, apart, pinned = trying.draft, [], []
    for name in (None, *draft.params):
        guesses, wrong = list(_sides(draft, name) if name else _batches(draft)), ""
        for axes in guesses:
            if (failure := _try(trying, infer(replace(known, apart=[axes])), axes)) is None:
                apart.append(axes)
                break
            wrong = wrong or failure
        else:
            if guesses:
                what = f"sizes that are all {name}" if name else "a first size of 1"
                pinned.append(
                    f"Pinned to {what}, as in every call: otherwise {wrong or 'it raises'}."
                )
    return apart, pinned
