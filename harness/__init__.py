"""Check, benchmark and reproduce GPU kernels against PyTorch references.

The names in `__all__` are the public API, with those of `kernelgauge.strategies`,
`kernelgauge.kernels`, `kernelgauge.reference` and `kernelgauge.reports`. Every other module is
internal.

PYTEST_DONT_REWRITE: `capture` imports this before pytest starts, which would warn of that.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelgauge.bridge import emulate
    from kernelgauge.check.assertion import assert_matches
    from kernelgauge.check.models.assertion import assert_modules_match
    from kernelgauge.generate.make import Make
    from kernelgauge.model.declare import op
    from kernelgauge.model.errors import KernelFault, Unsupported
    from kernelgauge.model.guarantees import batch_invariant
    from kernelgauge.model.options import UPSTREAM, baseline, known, rejects, size, tol
    from kernelgauge.tools.kernelbench.declaration import kernelbench

__version__ = "0.2.0"

__all__ = [
    "UPSTREAM",
    "KernelFault",
    "Make",
    "Unsupported",
    "assert_matches",
    "assert_modules_match",
    "baseline",
    "batch_invariant",
    "emulate",
    "kernelbench",
    "known",
    "op",
    "rejects",
    "size",
    "tol",
]

# Loaded on first use: pytest imports this package in every project, and torch takes seconds.
_HOMES = {
    "UPSTREAM": "model.options",
    "KernelFault": "model.errors",
    "Make": "generate.make",
    "Unsupported": "model.errors",
    "assert_matches": "check.assertion",
    "assert_modules_match": "check.models.assertion",
    "baseline": "model.options",
    "batch_invariant": "model.guarantees",
    "emulate": "bridge",
    "kernelbench": "tools.kernelbench.declaration",
    "known": "model.options",
    "op": "model.declare",
    "rejects": "model.options",
    "size": "model.options",
    "tol": "model.options",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "strategies":
            return import_module("kernelgauge.strategies")
        if name not in _HOMES:
            raise AttributeError(f"module 'kernelgauge' has no attribute {name!r}")
        return getattr(import_module(f"kernelgauge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
