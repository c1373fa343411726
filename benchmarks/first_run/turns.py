"""How a script that times waits for its turn.

gpu_run.py starts many such scripts at once. Each compiles and verifies, and then waits with no
CUDA context until it has the machine to itself. A script that is started by hand never waits.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Final, NoReturn

READY_FILE: Final = "GPU_RUN_READY_FILE"  # The script makes this file once it is waiting.
DEADLINE: Final = "GPU_RUN_DEADLINE"  # for its untimed work, by `time.monotonic`
TURN_OVER: Final = ".over"  # the suffix of a second file, which `end_turn` makes
INTERRUPTED: Final = 130
GAVE_UP: Final = "the call had no time left to compile it"
_MARGIN_S: Final = 30.0  # for a backward pass that is still compiling, and for the costs


@contextlib.contextmanager
def until_the_deadline() -> Iterator[None]:
    """The deadline comes as Ctrl-C, and ends the block with no exception."""
    if DEADLINE not in os.environ:
        yield
        return
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    with contextlib.suppress(KeyboardInterrupt):
        try:
            left_s = float(os.environ[DEADLINE]) - time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, max(left_s, 0.001))
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _is_ready() -> bool:
    return READY_FILE in os.environ and Path(os.environ[READY_FILE]).exists()


def giving_up(function: Callable[..., Any]) -> Callable[..., Any]:
    """A baseline that raises when the deadline is near, so that the others can still be timed."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError(GAVE_UP)

    def call(**inputs: Any) -> Any:
        if DEADLINE not in os.environ or _is_ready():
            return function(**inputs)
        if (left_s := float(os.environ[DEADLINE]) - _MARGIN_S - time.monotonic()) <= 0:
            give_up()
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, left_s)
        try:
            return function(**inputs)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    return call


def wait_for_turn() -> None:
    if READY_FILE in os.environ:
        Path(os.environ[READY_FILE]).touch()
        if not sys.stdin.readline():  # gpu_run.py has gone, or has no time left.
            sys.exit(INTERRUPTED)


def end_turn() -> None:
    """The script will time nothing more, so the next one may start while it finishes."""
    if READY_FILE in os.environ:
        Path(os.environ[READY_FILE]).with_suffix(TURN_OVER).touch()


def shared_file(name: str) -> Path | None:
    """A path that is the same for all the scripts of one call, and that no later call sees."""
    return Path(os.environ[READY_FILE]).with_name(name) if READY_FILE in os.environ else None
