"""Run histories as pandas DataFrames. Nothing here imports torch or Triton."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelgauge.reports.store.errors import ReportError

if TYPE_CHECKING:
    from kernelgauge.reports.render.frames import history_frame, verdict_frame, write_csv

__all__ = ["ReportError", "history_frame", "verdict_frame", "write_csv"]


def __getattr__(name: str) -> Any:
    """Import pandas on first use: every benchmark process imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.render.frames"), name)


def __dir__() -> list[str]:
    return __all__
