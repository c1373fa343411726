"""Send Triton's launches to the stand-in card, and give Triton a driver for it."""

from types import ModuleType
from typing import Any


def after_import(triton: ModuleType) -> None:
    """This runs before kernelgauge can import Triton, so it takes these for the real functions."""
    from triton.backends import backends
    from triton.runtime.jit import JITFunction

    from stand_in_card.triton_driver import CardDriver

    real_run = JITFunction.run

    def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not CardDriver.is_active():
            return real_run(function, *args, grid=grid, warmup=warmup, **kwargs)
        from stand_in_card.launcher import launch

        return launch(function, args, kwargs, grid, warmup)

    JITFunction.run = run
    backends["nvidia"] = type(backends["nvidia"])(backends["nvidia"].compiler, CardDriver)
