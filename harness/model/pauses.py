"""Stop the clock of a kernel's timeout while the harness does slow work of its own."""

import contextlib
from collections.abc import Callable, Iterator

Pause = Callable[[float], contextlib.AbstractContextManager[None]]

_pause: Pause | None = None


def on_pause(pause: Pause) -> None:
    """A worker calls this once, since only it knows how to tell its pool."""
    global _pause
    _pause = pause


@contextlib.contextmanager
def own_work(most_seconds: float) -> Iterator[None]:
    """The time spent inside is not the kernel's, and neither is a crash there."""
    with _pause(most_seconds) if _pause else contextlib.nullcontext():
        yield
