"""Feed pytest-benchmark samples that were measured elsewhere.

It cannot interleave subjects or read a device's clock, so it gets a timer that replays the samples.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pytest


class ReplayTimer:
    """A timer that starts each round at zero, and ends it at the next sample."""

    def __init__(self) -> None:
        self._samples: Iterator[float] = iter(())
        self._now = 0.0

    def __call__(self) -> float:
        now, self._now = self._now, 0.0
        return now

    def __str__(self) -> str:
        return "kernelgauge"

    def _advance(self) -> None:
        self._now = next(self._samples, 0.0)

    def replay(
        self, samples: Sequence[float], flags: Iterable[str], benchmark: Any, test: pytest.Item
    ) -> None:
        self._samples = iter(samples)
        benchmark.pedantic(self._advance, rounds=len(samples))
        for flag in flags:
            test.warn(pytest.PytestWarning(f"this time is in doubt: {flag}"))
