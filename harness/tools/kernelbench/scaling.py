"""Which of a problem's numbers are sizes, and how far each must come down to be cheap."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.mode import DispatchMode
from kernelgauge.generate.copies import tensors
from kernelgauge.model.options import Size
from kernelgauge.tools.kernelbench.problem import ProblemFile

_MOST_ELEMENTS: Final = 1 << 19  # of any tensor, with every size at the top of its range
_LEAST_TOP: Final = 4


class _Shapes(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[torch.Size] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen += [tensor.shape for tensor in tensors(result).values()]
        return result


@dataclass(frozen=True)
class _Run:
    shapes: tuple[torch.Size, ...]
    finished: bool

    @property
    def elements(self) -> int:
        return max((shape.numel() for shape in self.shapes), default=0)


class Scaling:
    """Works on `meta` tensors, so the problem's own sizes cost nothing."""

    def __init__(self, problem: ProblemFile) -> None:
        self._problem = problem
        self._needs_values = False  # so that it cannot run on `meta` even at its own sizes
        self._needs_values = not self._on_meta(()).finished
        self._run = functools.cache(self._on_meta)
        self._own = self._run(())
        # By param: the numbers that it sets. Equal ones that cannot vary apart share a param.
        self.numbers: dict[str, tuple[str, ...]] = {}
        for name, value in problem.numbers.items():
            equal = tuple(other for other, theirs in problem.numbers.items() if theirs == value)
            if not any(name in group for group in self.numbers.values()):
                for group in ((name,), equal):
                    if self._is_size(dict.fromkeys(group, value * 2)):
                        self.numbers[name] = group
                        break
        self.own = {name: problem.numbers[name] for name in self.numbers}

    def _on_meta(self, sizes: tuple[tuple[str, int], ...]) -> _Run:
        shapes, finished = _Shapes(), False
        with contextlib.suppress(Exception), torch.device("meta"), torch.no_grad(), shapes:
            names = self._problem.at(dict(sizes))
            model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
            finished = self._needs_values  # then only its inputs can be made here
            model(*inputs)
            finished = True
        return _Run(tuple(shapes.seen), finished)

    def _is_size(self, sizes: Mapping[str, int]) -> bool:
        run = self._run(tuple(sizes.items()))
        return run.finished and run.shapes != self._own.shapes

    def sizes(self, params: Mapping[str, int]) -> dict[str, int]:
        return {number: params[name] for name, group in self.numbers.items() for number in group}

    def _at(self, params: Mapping[str, int]) -> _Run:
        return self._run(tuple(self.sizes(params).items()))

    def accepts(self, /, **params: int) -> bool:
        return self._at(params).finished

    def ranges(self) -> dict[str, Size]:
        """Halve the largest size that makes the largest tensor smaller, for as long as needed."""
        tops = dict(self.own)
        while (elements := self._at(tops).elements) > _MOST_ELEMENTS:
            names = sorted((name for name in tops if tops[name] > _LEAST_TOP), key=tops.__getitem__)
            halved = (tops | {name: (tops[name] + 1) // 2} for name in reversed(names))
            total = sum(
                shape.numel() for shape in self._at(tops).shapes if shape.numel() == elements
            )
            helps = (
                sizes
                for sizes in halved
                if self.accepts(**sizes)
                and sum(s.numel() for s in self._at(sizes).shapes if s.numel() >= elements) < total
            )
            if (smaller := next(helps, None)) is None:
                break
            tops = smaller
        return {name: self._range(name, tops) for name in tops}

    def _range(self, name: str, tops: Mapping[str, int]) -> Size:
        top = tops[name]
        steps = (divisor for divisor in range(1, top) if top % divisor == 0)
        step = next((more for more in steps if self.accepts(**{**tops, name: top + more})), top)
        lows = (size for size in range(step, top, step) if self.accepts(**{**tops, name: size}))
        return Size(next(lows, top), top, step)
