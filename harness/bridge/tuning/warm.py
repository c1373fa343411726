"""Watch what Triton's own autotuners pick, and steer nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from triton.runtime.autotuner import Autotuner

from kernelgauge.bridge.tuning.tuner import Pick, Tuner, Tuning, signature_of

_real_autotuned_run = Autotuner.run
_real_bench = Autotuner._bench
_real_check_disk_cache = Autotuner.check_disk_cache


class WarmTuner(Tuner):
    """Leaves each autotuner to its own cache, however that was filled."""

    def __init__(self) -> None:
        super().__init__(Tuning())
        self._running: list[tuple[Any, tuple[Any, ...]]] = []  # each with its launch's signature

    def run(self, autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._running.append((autotuner, signature_of(autotuner, args, kwargs)))
        try:
            return _real_autotuned_run(autotuner, *args, **kwargs)
        finally:
            self._running.pop()

    def pick_for(self, kernel: Any, kwargs: dict[str, Any]) -> Pick:
        """How the launch of `kernel` that is under way was configured."""
        keywords = {name: value for name, value in kwargs.items() if not hasattr(value, "shape")}
        pick = Pick(kernel.fn, keywords)
        for autotuner, signature in self._running:
            if autotuner.base_fn is pick.function:  # A hook may launch other kernels.
                pick = replace(pick, config=autotuner.best_config, signature=signature)
        return pick


class RealTuner(WarmTuner):
    """Lets a cold autotuner time its configs and use its disk cache too, as with no harness."""

    is_timing = False

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def rank(
        self, autotuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[float]:
        before, self.is_timing = self.is_timing, True
        try:
            return _real_bench(autotuner, *args, config=config, **kwargs)
        finally:
            self.is_timing = before

    def check_disk_cache(
        self, autotuner: Any, key: Any, configs: Any, bench: Callable[[], None]
    ) -> bool:
        return _real_check_disk_cache(autotuner, key, configs, bench)
