"""A worker's side of borrowing the cores for which its pool has no job left.

Outside a worker, and in one whose job has been started again, no core is ever lent.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from kernelgauge.workers.isolation import Done


@dataclass(frozen=True)
class WantsCores:
    """Tells the pool that the worker can use more cores, or else that it gives them all back."""

    wanted: bool


@dataclass(frozen=True)
class StartAlone:
    """In place of a result, this has the pool start the job again and lend it no cores."""

    reason: str


@dataclass
class _Loan:
    send: Callable[[Any], None] = lambda message: None
    grants: Connection | None = None  # the pool sends one message for each core
    reason: str = ""
    has_asked: bool = False
    borrowed: int = 0


_link = _Loan()


def connect(send: Callable[[Any], None], grants: Connection | None, reason: str = "") -> None:
    """Called once in each new process, with the `reason` of a job that must run alone."""
    global _link
    _link = _Loan(send, grants, reason)


def borrow() -> int:
    """The number of cores that the worker has beside its own. It grows until `give_back`."""
    if _link.grants is None:
        return 0
    if not _link.has_asked:
        _link.has_asked = True
        _link.send(WantsCores(True))
    while _link.grants.poll():
        _link.grants.recv()
        _link.borrowed += 1
    return _link.borrowed


def give_back() -> None:
    """This is final, since a grant that is still on its way would count for a later request."""
    if _link.grants is not None and _link.has_asked:
        _link.send(WantsCores(False))
    _link.grants = None


def start_again_alone(reason: str) -> None:
    """End this worker. The next one finds the reason in `why_alone`."""
    _link.send(Done(StartAlone(reason)))
    os._exit(1)


def why_alone() -> str:
    return _link.reason
