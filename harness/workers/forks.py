"""A copy of a worker that answers its questions, one at a time.

A fork has all that its worker has imported and compiled. It stays in the worker's process group, so
whatever ends the worker ends it too.
"""

import contextlib
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any, Final

from kernelgauge.model.findings import Kind
from kernelgauge.workers import cores, isolation, pool
from kernelgauge.workers.isolation import Done, Lost

_LONGEST_WAIT_S: Final = 0.25


def _serve(answer: Callable[[Any], Any], pipe: Connection) -> None:
    threading.Thread(target=pool.die_with_parent, daemon=True).start()
    isolation.connect(pipe.send, {})
    cores.connect(pipe.send, None)
    with contextlib.suppress(EOFError):
        while True:
            result = answer(pipe.recv())
            sys.stdout.flush()  # A fork ends by being killed, which would drop a kernel's prints.
            pipe.send(Done(result))


class Fork:
    def __init__(self, answer: Callable[[Any], Any], stall_s: float) -> None:
        """Call this in a worker. A fork that is asked and stays silent for `stall_s` is lost."""
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._stall_s, self._deadline = stall_s, 0.0
        self._process = context.Process(target=_serve, args=(answer, theirs))
        pool.launch(self._process, pool.Start.FORK)
        theirs.close()

    def ask(self, question: Any) -> None:
        self._deadline = time.monotonic() + self._stall_s
        with contextlib.suppress(OSError):  # If the fork has died, `poll` says so.
            self.pipe.send(question)

    def poll(self) -> Done | None:
        """The answer, or a `Lost` in its place. None while the fork is still at work."""
        while self.pipe.poll():
            try:
                message = self.pipe.recv()
            except (EOFError, OSError):
                return Done(Lost(Kind.CRASH, "crashed"))
            if isinstance(message, Done):
                return message
            self._deadline = time.monotonic() + max(self._stall_s, message.patience_s)
        if not self._process.is_alive():
            return Done(Lost(Kind.CRASH, "crashed"))
        if time.monotonic() > self._deadline:
            return Done(Lost(Kind.HANG, "did not return"))
        return None

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self.pipe.close()


def wait_for_any(forks: Iterable[Fork]) -> None:
    """Return when one of them has sent something, and in any case soon."""
    wait([fork.pipe for fork in forks], _LONGEST_WAIT_S)
