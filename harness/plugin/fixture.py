"""`kg_benchmark`: time any callable by `bench`'s rules, in a user's own pytest-benchmark test."""

from collections.abc import Callable
from statistics import median
from typing import Any

import pytest

from kernelgauge.plugin.replay_timer import ReplayTimer


class KgBenchmark:
    def __init__(self, benchmark: Any, timer: ReplayTimer, test: pytest.Item) -> None:
        self._benchmark, self._timer, self._test = benchmark, timer, test
        self.setup: Callable[[], object] = lambda: None  # called before each run, and not timed

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time `function(*args, **kwargs)`, and return what its first call gave."""
        from kernelgauge.bench.callable import time_callable

        benchmark = self._benchmark
        if benchmark.disabled:
            self.setup()
            return benchmark(function, *args, **kwargs)
        result, timed = time_callable(function, args, kwargs, self.setup)
        if timed is None:
            benchmark.disabled = True
            self._test.warn(pytest.PytestWarning("not timed: it runs in the emulator"))
            return benchmark(lambda: result)
        clock, gpu, measured = timed
        benchmark.extra_info["kernelgauge"] = {
            "clock": clock,
            "subject": "kernel",
            "gpu": gpu,
            "processes": [median(measured.seconds)],
            "yardstick": list(filter(None, [measured.yardstick])),
            "flags": list(measured.flags),
        }
        self._timer.replay(measured.seconds, measured.flags, benchmark, self._test)
        return result


@pytest.fixture
def kg_benchmark(benchmark: Any, request: pytest.FixtureRequest) -> KgBenchmark:
    """Like `benchmark`, with kernelgauge's clocks, warm-up and stopping rule."""
    benchmark._timer = timer = ReplayTimer()  # a marker is too late if `benchmark` was made first
    return KgBenchmark(benchmark, timer, request.node)
