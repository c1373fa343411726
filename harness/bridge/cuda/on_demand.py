"""The front end for CUDA C++ starts when an extension is built, so other ops pay nothing for it."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from kernelgauge.bridge.cuda.build.hooks import StandInRuntime

T = TypeVar("T")


class RuntimeOnDemand:
    @functools.cached_property
    def _extensions(self) -> StandInRuntime:
        from kernelgauge.bridge.cuda.extensions import Extensions

        return Extensions()

    def libraries(self) -> Sequence[Path]:
        return self._extensions.libraries()

    def load(self, library: Path, load: Callable[[], T]) -> T:
        return self._extensions.load(library, load)
