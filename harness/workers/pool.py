"""Run each job in a process of its own, so that a crash or a hang costs that job alone."""

import contextlib
import faulthandler
import functools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, Final, Generic, TypeVar

from kernelgauge.model.errors import UsageError, describe
from kernelgauge.model.findings import Kind
from kernelgauge.workers import cores, interrupts, isolation, scratch
from kernelgauge.workers.cores import StartAlone, WantsCores
from kernelgauge.workers.devices import count_gpus, seeing_cards
from kernelgauge.workers.isolation import Done, Guarded, Lost

Job = TypeVar("Job")
Result = TypeVar("Result")
Emit = Callable[[Any], None]
# Each message that finds the parent waiting takes a core from a worker, so they are read in bulk.
_NAP_S: Final = 0.02
_MESSAGES_PER_TURN: Final = 500
RunJobs = Callable[..., Iterator[tuple[Any, Any]]]  # `run_jobs`, or a fleet's

_PRELOAD: Final = "kernelgauge.workers.preload"
STARTUP_S: Final = 300.0  # imports on a loaded machine are no hang, however short `stall_s` is

_servers_to_extend: set[int] = set()  # see `preload`


class Start(Enum):
    """Where a job runs."""

    SERVER = "forkserver"  # in a fork of a server that has imported torch and never uses CUDA
    FRESH = "spawn"  # in a new interpreter, with a hash seed and a memory layout of its own
    FORK = "fork"  # in a fork of this process, with all that it has imported and patched
    HERE = None  # in this process, with no isolation, for a debugger

    @classmethod
    def like_this_process(cls) -> "Start":
        """A fork, unless the machine has a GPU, since CUDA does not survive a fork."""
        return cls.SERVER if count_gpus() else cls.FORK


class Restarted:
    """Passed to `on_progress` when a job starts again, and so will repeat what it has sent."""


@dataclass
class _Worker(Generic[Job]):
    job: Job
    losses: dict[str, Lost]
    process: Any
    pipe: Connection
    grants: Connection  # takes one message for each core that it is lent
    card: int | None  # its place among the workers that use a GPU
    deadline: float
    key: str | None = None
    why_alone: str = ""
    wants_cores: bool = False
    borrowed: int = 0


def die_with_parent() -> None:
    """Wait for the parent to end, and then kill this process's whole group."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _attempt(work: Callable[[Job, Emit], Result], job: Job, emit: Emit) -> Result | Lost:
    try:
        return work(job, emit)
    except Exception as error:
        if os.environ.get("KERNELGAUGE_TRACEBACK"):
            raise
        return Lost(
            Kind.EXCEPTION, str(error) if isinstance(error, UsageError) else describe(error)
        )


def _serve(
    work: Callable[[Job, Emit], Any],
    job: Job,
    losses: dict[str, Lost],
    why_alone: str,
    pipe: Connection,
    grants: Connection,
    environment: dict[str, str],
    start: Start,
) -> None:
    os.setpgid(0, 0)  # out of Ctrl-C's reach, and killed together with whatever it starts
    interrupts.end_silently()
    threading.Thread(target=die_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    if start is Start.FORK:
        faulthandler.disable()  # pytest's would print a traceback for a crash that is reported
        sys.modules["torch"].set_num_threads(1)  # the parent's OpenMP threads are not here
    isolation.connect(pipe.send, losses)
    # A job that starts again must make its calls in the same order, to meet its loss again.
    cores.connect(pipe.send, None if losses or why_alone else grants, why_alone)
    result = _attempt(work, job, pipe.send)
    # A loss that the job did not get back to must not be forgotten.
    result = isolation.pending() or result
    used_dynamo = _PRELOAD in sys.modules and "torch._dynamo" in sys.modules
    pipe.send(Done(result, os.getppid() if used_dynamo and start is Start.SERVER else None))


def _stop(worker: _Worker[Any], grace_s: float = 0.0) -> None:
    worker.process.join(grace_s)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.process.pid, signal.SIGKILL)
    worker.process.kill()
    worker.process.join()
    worker.pipe.close()
    worker.grants.close()


def _cause_of_death(worker: _Worker[Any]) -> Lost:
    worker.process.join(5)
    code = worker.process.exitcode
    if code is not None and code < 0:
        message = f"the process was killed by {signal.Signals(-code).name}"
        return Lost(Kind.CRASH, message, out_of_memory=-code == signal.SIGKILL)
    return Lost(Kind.CRASH, f"the process ended with exit code {code}")


def _context(start: Start) -> Any:
    context = multiprocessing.get_context(start.value)
    if start is Start.SERVER:
        scratch.socket_folder()
        context.set_forkserver_preload([_PRELOAD])
    return context


def warm_up() -> None:
    """Start the fork server now, so that it imports torch while the caller does other work."""
    from multiprocessing import forkserver

    _context(Start.SERVER)
    with interrupts.held():
        forkserver.ensure_running()


def launch(process: Any, start: Start) -> None:
    while start is Start.SERVER and _servers_to_extend:
        with contextlib.suppress(ProcessLookupError):
            os.kill(_servers_to_extend.pop(), signal.SIGUSR1)
    # multiprocessing would run the main script again in the worker, which needs nothing of it.
    main = sys.modules["__main__"]
    if start is not Start.FORK:
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        # Python warns of a fork beside other threads, such as xdist's. The worker uses none.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
    finally:
        sys.modules["__main__"] = main


def _poll(worker: _Worker[Job], stall_s: float, on_progress: Callable[[Job, Any], None]) -> Any:
    """`Done` if the worker's job is over, and otherwise None."""
    for _ in range(_MESSAGES_PER_TURN):
        if not worker.pipe.poll():
            if not worker.process.is_alive() and not worker.pipe.poll():
                return Done(_cause_of_death(worker))
            late = time.monotonic() > worker.deadline
            return Done(Lost(Kind.HANG, f"no progress for {stall_s:g} s")) if late else None
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            return Done(_cause_of_death(worker))
        worker.deadline = time.monotonic() + max(stall_s, getattr(message, "patience_s", 0))
        if isinstance(message, Done):
            return message
        if isinstance(message, Guarded):
            worker.key = message.key
        elif isinstance(message, WantsCores):
            worker.wants_cores, worker.borrowed = message.wanted, 0
        else:
            on_progress(worker.job, message)
    return None


def _lend(running: list[_Worker[Job]], workers: int) -> None:
    """Give the cores that no job has to the workers that want them, each up to an even share."""
    idle = workers - sum(1 + worker.borrowed for worker in running)
    for worker in running:
        share = math.ceil(workers / len(running))
        while idle > 0 and worker.wants_cores and 1 + worker.borrowed < share:
            with contextlib.suppress(OSError):  # If the worker has died, `_poll` says so.
                worker.grants.send(None)
            worker.borrowed += 1
            idle -= 1


def run_jobs(
    work: Callable[[Job, Emit], Result],
    jobs: Iterable[Job],
    *,
    workers: int = 1,
    stall_s: float = STARTUP_S,
    start: Start = Start.SERVER,
    gpus: int = 0,
    cards_of: Callable[[Job], int] | None = None,
    most_on_cards: int = 0,
    alone: bool = False,
    on_progress: Callable[[Job, Any], None] = lambda job, message: None,
    wanted: Callable[[Job], bool] = lambda job: True,
    on_turn: Callable[[], None] = lambda: None,
) -> Generator[tuple[Job, Result | Lost], None, None]:
    """Yield each job with its result, as they finish.

    `work(job, emit)` is a module-level function. A worker that is silent for `stall_s` seconds is
    killed. A job whose worker is lost under a guard starts again: see `isolation`. With `gpus`,
    each worker sees one of that many cards, or as many as `cards_of` says, and at most
    `most_on_cards` workers see any. A job that is `alone` shares its device with none. One that is
    not `wanted` when its turn comes is dropped. If `jobs` is a deque, the caller may add to it
    between results. Leaving the loop kills the jobs that still run. Once no job is waiting, those
    that run may borrow the rest of the `workers`: see `cores`. `on_turn` is called a few
    times a second, however silent the workers are, and may raise to end them.
    """
    waiting = jobs if isinstance(jobs, deque) else deque(jobs)
    if start is Start.HERE:
        while waiting:
            if not wanted(job := waiting.popleft()):
                continue
            if cards_of and not cards_of(job) and count_gpus():  # This process cannot hide them.
                options = {"stall_s": stall_s, "on_progress": on_progress, "cards_of": cards_of}
                yield job, run_one(work, job, **options)
            else:
                yield job, _attempt(work, job, functools.partial(on_progress, job))
        return
    context, workers = _context(start), 1 if alone else workers
    running: list[_Worker[Job]] = []

    def uses_a_card(job: Job) -> bool:
        return bool(cards_of(job) if cards_of else gpus)

    def has_room(job: Job) -> bool:
        on_cards = sum(worker.card is not None for worker in running)
        return not (uses_a_card(job) and 0 < most_on_cards <= on_cards)

    def begin(job: Job, losses: dict[str, Lost], why_alone: str = "") -> None:
        card = min(set(range(workers)) - {worker.card for worker in running})
        ours, theirs = context.Pipe(duplex=False)
        their_grants, grants = context.Pipe(duplex=False)
        environment = seeing_cards(os.environ, card, cards_of(job) if cards_of else 1, gpus)
        arguments = (work, job, losses, why_alone, theirs, their_grants, environment, start)
        process = context.Process(target=_serve, args=arguments)
        with interrupts.held():
            launch(process, start)
            theirs.close()
            their_grants.close()
            deadline = time.monotonic() + max(stall_s, STARTUP_S)
            held = card if uses_a_card(job) else None
            running.append(
                _Worker(job, losses, process, ours, grants, held, deadline, why_alone=why_alone)
            )

    try:
        while waiting or running:
            on_turn()
            for job in list(waiting):
                if len(running) >= workers:
                    break
                if has_room(job):
                    waiting.remove(job)
                    if wanted(job):
                        begin(job, {})
            _lend(running, workers)
            time.sleep(_NAP_S)
            wait([worker.pipe for worker in running], timeout=0.25 if running else 0)
            for worker in list(running):
                if (done := _poll(worker, stall_s, on_progress)) is None:
                    continue
                running.remove(worker)
                result = done.result
                _servers_to_extend.update(filter(None, [done.used_dynamo_in]))
                _stop(worker, 0 if isinstance(result, Lost) else 2)  # time to flush its output
                if isinstance(result, StartAlone):
                    on_progress(worker.job, Restarted())
                    begin(worker.job, worker.losses, result.reason)
                    continue
                if isinstance(result, Lost) and worker.key is not None:
                    result = replace(result, key=worker.key)
                    if isolation.cost_of(worker.losses) < 2 * isolation.LOSS_BUDGET:
                        on_progress(worker.job, Restarted())
                        begin(worker.job, worker.losses | {worker.key: result}, worker.why_alone)
                        continue
                yield worker.job, result
    finally:
        for worker in running:
            _stop(worker)


def run_one(work: Callable[[Job, Emit], Result], job: Job, **options: Any) -> Result | Lost:
    [(_, result)] = run_jobs(work, [job], **options)
    return result
