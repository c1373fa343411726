"""Sizes that the calls left unvaried by chance: a batch of one, or sizes that were always equal.

The calls cannot tell chance from need, so each guess is tried. Sizes get a param of their own
unless the op raises when they change.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.generate.copies import tensors
from kernelgauge.tools.capture.draft import Axis, Draft, Extent
from kernelgauge.tools.capture.inference import Guesses, Infer
from kernelgauge.tools.capture.trying import Trying

_MOST_GUESSES: Final = 16  # about one param

Axes = tuple[Axis, ...]


class _Uses(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used += tensors([args, kwargs]).values()
        return func(*args, **(kwargs or {}))


def _ignored_by_reference(trying: Trying) -> set[str]:
    """The paths of such tensors as scratch memory, which the reference takes at any size."""
    uses = _Uses()
    inputs = trying.reference(trying.sample(next(trying.plain_cases())), uses).inputs
    used = {id(tensor) for tensor in uses.used}
    ignored = {path for path, tensor in tensors(inputs).items() if id(tensor) not in used}
    absent = trying.draft.shapes.keys() - tensors(inputs).keys()
    return ignored | absent


def _batches(draft: Draft) -> Iterator[Axes]:
    """If the first tensor's first size was always 1, guess which axes are the same batch."""
    ones = [path for path, shape in draft.shapes.items() if shape[:1] == [Extent()]]
    ranks = {path: len(shape) for path, shape in draft.shapes.items()}
    if ones and ones[0] == next(iter(ranks)):
        same = [path for path in ones if ranks[path] >= ranks[ones[0]]]
        guesses = ones, [path for path in ones if ranks[path] > 1], same, ones[:1]
        yield from dict.fromkeys(tuple((path, 0) for path in paths) for paths in guesses if paths)


def _axes_by_tensor(draft: Draft, name: str) -> dict[str, list[Axis]]:
    axes = defaultdict(list)
    for path, shape in draft.shapes.items():
        for at, extent in enumerate(shape):
            if extent == Extent((name,)):
                axes[path].append((path, at))
    return axes


def _has_square(axes: dict[str, list[Axis]]) -> bool:
    return any(len(own) > 1 for own in axes.values())


def _splits(axes: dict[str, list[Axis]]) -> Iterator[Axes]:
    """Ways to give some of these axes a new param, with at most one axis of each tensor."""
    first = next(iter(axes.values()))[0]
    options: list[list[Axis | None]] = []
    for own in axes.values():
        options.append([axis for axis in reversed(own) if axis != first])
        if len(own) == 1:
            options[-1].append(None)
    for chosen in itertools.islice(itertools.product(*options), _MOST_GUESSES):
        if any(chosen):
            yield tuple(filter(None, chosen))


def _old_names(old: Draft, new: Draft) -> dict[str, str]:
    """For each size in the new draft, the one that it comes from. Either may have been renamed."""
    pairs = (
        pair for path in old.shapes for pair in zip(new.shapes[path], old.shapes[path], strict=True)
    )
    return dict(names for now, was in pairs for names in zip(now.names, was.names, strict=False))


def _accepts_split(trying: Trying, draft: Draft, axes: Axes) -> bool:
    """Whether the op still runs when the new param of these axes differs from the old one.

    Two cases are tried, since the sizes of one may be equal or 1, and then broadcast by chance.
    """
    old = trying.draft
    new = trying.other(replace(draft, kernel=old.kernel, mutates=old.mutates))
    was, (path, at) = _old_names(old, draft), axes[0]
    [added] = draft.shapes[path][at].names
    sides = [name for name in was if was[name] == was.get(added)] or [added]
    for params in trying.accepted[:2] or [trying.seen]:
        same = {name: params.get(was.get(name, name), seen) for name, seen in new.seen.items()}
        if added not in was:
            same[added] = 1
        for name in sides:
            # A size may be at its limit already, and then only a smaller one can tell.
            others = [size for size in (2 * same[name], same[name] // 2) if size > 1]
            if all(new.refusal(same | {name: size}) for size in others):
                return False
    return True


def separable(trying: Trying, infer: Infer, known: Guesses) -> list[Axes]:
    """The sets of axes that can have a param of their own, at most one for each present param."""
    draft, ignored = trying.draft, _ignored_by_reference(trying)
    alternatives = [_batches(draft)]
    for name in draft.params:
        axes = _axes_by_tensor(draft, name)
        # Offsets must end at their tensors' size, which a reference that slices does not enforce.
        would_raise = not draft.variables and ignored.isdisjoint(axes)
        if _has_square(axes) or (len(axes) > 1 and would_raise):
            alternatives.append(_splits(axes))
    apart = []
    for guesses in alternatives:
        for guess in guesses:
            if _accepts_split(trying, infer(replace(known, apart=[*known.apart, guess])), guess):
                apart.append(guess)
                break
    return apart


def mark_pinned(draft: Draft) -> None:
    """Note in the draft where the op needs a batch of one, or sizes that are equal."""
    pinned = ["a first size of 1"] if any(_batches(draft)) else []
    for name in draft.params:
        if _has_square(_axes_by_tensor(draft, name)):
            pinned.append(f"sizes that are all {name}")
    for what in pinned:
        draft.remark("params=", f"Pinned to {what}, as in every call: otherwise the op raises.")
