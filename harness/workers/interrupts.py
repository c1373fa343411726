"""Keep Ctrl-C from printing a traceback, in the command and in the processes that it starts."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Final

from kernelgauge.exit_codes import ExitCode

_RETRY_S: Final = 0.05


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Delay Ctrl-C until the block ends. Start processes in here.

    They inherit the blocked signal, so it cannot reach them before they call `end_silently`.
    """
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # this unblocks the signal if it has to start the tracker
    handler, arrived = signal.getsignal(signal.SIGINT), []
    # Another thread may still take the signal, and Python then runs the handler in the main one.
    defers = callable(handler) and threading.current_thread() is threading.main_thread()
    if defers:
        signal.signal(signal.SIGINT, lambda *_: arrived.append(True))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if defers:
            signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)


def end_silently() -> None:
    """In a process that was started under `held`: let Ctrl-C end it with no exception."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def _retry_if_swallowed(unraisable: Any) -> None:
    """Python prints and then drops an exception that is raised in a finalizer or a callback."""
    if not issubclass(unraisable.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return
    timer = threading.Timer(_RETRY_S, os.kill, (os.getpid(), signal.SIGINT))
    timer.daemon = True
    timer.start()


def _kill_workers() -> None:
    """A second Ctrl-C can cut the pool's own cleanup short, and Python would wait for them."""
    import multiprocessing

    for worker in multiprocessing.active_children():
        worker.kill()


def run_interruptibly(command: Callable[[], None]) -> None:
    """Exit with 130 after Ctrl-C, whatever exception a library has turned it into."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as for a shell's background job
        command()
        return
    interrupted, running = False, True

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        if running:
            raise KeyboardInterrupt

    sys.unraisablehook = _retry_if_swallowed
    signal.signal(signal.SIGINT, interrupt)
    try:
        command()
    except BaseException:
        running = False
        if not interrupted:
            raise
    running = False
    if interrupted:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _kill_workers()
        # Python counts an interrupt that left an `exec` of text as unhandled, even if it was caught
        # later, and ends the process by the signal. The next such `exec` clears that.
        exec("")
        raise SystemExit(ExitCode.INTERRUPTED)
