"""A worker's side of crash isolation: a crash or a hang becomes a value that its job can handle.

A job runs users' code under `guard(key)`. If the worker dies there, the pool starts the job again
in a new worker, where `loss_at(key)` returns what happened, so that the job need not make the same
call. Jobs are deterministic, so the new worker gets back to that key. Outside a worker, nothing
here has any effect.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from kernelgauge.model import pauses
from kernelgauge.model.findings import Finding, Kind

# A job may lose this many workers to crashes before it should avoid more. A hang costs a whole
# timeout, so it counts as several crashes.
LOSS_BUDGET: Final = 12
_CRASHES_PER_HANG: Final = 6


@dataclass(frozen=True)
class Lost:
    """Why a worker gave no result."""

    kind: Kind  # CRASH, HANG or DEVICE_ASSERT; EXCEPTION if the job or the declaration raised
    message: str
    key: str | None = None  # of the guard that it was under
    out_of_memory: bool = False  # it got SIGKILL, as Linux sends when no memory is left

    @property
    def reason(self) -> str:
        if self.kind is Kind.HANG:
            return f"{self.message} (--timeout sets the limit)"
        return self.message

    @property
    def finding(self) -> Finding:
        """The finding for a worker that was lost while it called a kernel."""
        verbs = {Kind.HANG: "did not return", Kind.DEVICE_ASSERT: "failed an assertion"}
        verb = verbs.get(self.kind, "crashed")
        return Finding(self.kind, f"the kernel {verb}: {self.reason}")


@dataclass(frozen=True)
class Guarded:
    """Tells the pool that the worker enters a guard, or with no key that it leaves one."""

    key: str | None
    patience_s: float = 0.0


@dataclass(frozen=True)
class Done:
    result: Any
    used_dynamo_in: int | None = None  # the process id of the fork server, if so


@dataclass
class _Link:
    send: Callable[[Any], None] | None = None
    losses: Mapping[str, Lost] = field(default_factory=dict)
    met: set[str] = field(default_factory=set)
    patience_s: float = 0.0
    guard: Guarded | None = None  # the one that the worker is under


_link = _Link()


def connect(send: Callable[[Any], None], losses: Mapping[str, Lost]) -> None:
    """Called once in each new worker, with the losses of the job's earlier ones."""
    _link.send, _link.losses, _link.met = send, losses, set()
    _link.guard = None
    pauses.on_pause(_outside_the_guard)


def cost_of(losses: Mapping[str, Lost]) -> int:
    return sum(_CRASHES_PER_HANG if lost.kind is Kind.HANG else 1 for lost in losses.values())


def loss_at(key: str) -> Lost | None:
    if key in _link.losses:
        _link.met.add(key)
    return _link.losses.get(key)


def lost_keys() -> list[str]:
    return list(_link.losses)


def pending() -> Lost | None:
    """The loss that this worker was started for, until the job has got back to it."""
    key = next(reversed(list(_link.losses)), None)
    return None if key is None or key in _link.met else _link.losses[key]


def losses_to_avoid() -> list[Lost]:
    """The earlier losses, once they have used up the budget."""
    return list(_link.losses.values()) if cost_of(_link.losses) >= LOSS_BUDGET else []


@contextlib.contextmanager
def guard(key: str, patience_s: float = 0.0) -> Iterator[None]:
    """`patience_s` is the least time allowed, for work that is slow whatever the timeout."""
    send = _link.send or (lambda message: None)
    _link.guard = Guarded(key, max(patience_s, _link.patience_s))
    send(_link.guard)
    try:
        yield
    finally:
        _link.guard = None
        send(Guarded(None, _link.patience_s))


@contextlib.contextmanager
def _outside_the_guard(seconds: float) -> Iterator[None]:
    expect_silence(seconds)
    try:
        yield
    finally:
        if _link.send is not None:
            _link.send(_link.guard or Guarded(None, _link.patience_s))


@contextlib.contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Allow at least that long for each step inside, guarded or not."""
    before, _link.patience_s = _link.patience_s, seconds
    expect_silence(seconds)
    try:
        yield
    finally:
        _link.patience_s = before


def expect_silence(seconds: float) -> None:
    """Allow that long until the next message, outside any guard."""
    if _link.send is not None:
        _link.send(Guarded(None, seconds))


def abandon(lost: Lost) -> None:
    """End this worker as a crash would, because nothing more can run in it."""
    if _link.send is not None:
        _link.send(Done(lost))
        os._exit(1)


def start_again(key: str, lost: Lost) -> None:
    """End this worker. In the next one, `loss_at(key)` returns `lost`."""
    with guard(key):
        abandon(lost)
