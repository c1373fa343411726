"""Stop the clock of a kernel's timeout while the harness does slow work of its own."""

import contextlib
from collections.abc import Callable, Iterator

Pause = Callable[[float], contextlib.AbstractContextManager[None]]

_pause: Pause | None = None
_is_paused = False


def on_pause(pause: Pause) -> None:
    """A worker calls this once, since only it knows how to tell its pool."""
    global _pause, _is_paused
    _pause, _is_paused = pause, False


@contextlib.contextmanager
def own_work(most_seconds: float) -> Iterator[None]:
    """The time spent inside is not the kernel's, and neither is a crash there.

    Inside another pause this does nothing, or its end would start the clock again too early.
    """
    global _is_paused
    if _pause is None or _is_paused:
        yield
        return
    _is_paused = True
    try:
        with _pause(most_seconds):
            yield
    finally:
        _is_paused = False
