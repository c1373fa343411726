"""The noisy runs of one sample's reference, made as they are needed and summed up by output."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from kernelgauge.generate.copies import tensors
from kernelgauge.judge.noise.allowance import Spread
from kernelgauge.judge.numerics import as_numbers
from kernelgauge.judge.outputs import Outputs, is_large, numbers_of

_Output = tuple[int, str]  # a step and a name


class NoisyRuns:
    def __init__(
        self, make: Callable[[int], list[Outputs]], oracle: Sequence[Outputs], counts: Sequence[int]
    ) -> None:
        """`make` gives the run of an index, empty if it failed. `spread` takes one of `counts`."""
        self._make, self._oracle, self._counts = make, oracle, counts
        self._is_large = is_large(oracle)
        self._runs: list[list[Outputs]] = []
        self._spreads: defaultdict[_Output, dict[int, Spread]] = defaultdict(lambda: {0: Spread()})

    def spread(self, step: int, name: str, count: int) -> Spread:
        """The spread of the first `count` runs, even if another output has needed more."""
        while len(self._runs) < count:
            self._runs.append(self._make(len(self._runs)))
            if self._is_large:  # sum it up now for all outputs, and let go of it
                for at, outputs in enumerate(self._oracle, 1):
                    for output in tensors(outputs.values):
                        self._advance((at, output), len(self._runs))
                self._runs[-1] = []
        self._advance((step, name), count)
        return self._spreads[step, name][count]

    def _advance(self, output: _Output, count: int) -> None:
        (step, name), spreads = output, self._spreads[output]
        expected: torch.Tensor | None = None
        for done in range(max(spreads), count):
            spread = spreads[done] if done in self._counts else spreads.pop(done)
            if run := self._runs[done]:
                if expected is None:
                    expected = as_numbers(self._oracle[step - 1].values[name])
                spread = spread.adding(numbers_of(run, step, name, expected), expected)
                if name in run[step - 1].overflowed:
                    spread = replace(spread, overflowed=True)
            spreads[done + 1] = spread
