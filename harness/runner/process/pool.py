"""Run each job in a process of its own, so that a crash or a hang costs that job alone."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Final, Generic, TypeVar

from kernelgauge.model.errors import UsageError, describe
from kernelgauge.model.findings import Kind

Job = TypeVar("Job")
Result = TypeVar("Result")
Progress = Callable[[Any], None]

# Imported once by the server that workers are forked from. It never touches CUDA.
_PRELOADED: Final = ["kernelgauge.runner.process.preload"]
_STARTUP_S: Final = 300.0  # imports on a loaded machine are no hang, however short `stall_s` is


@dataclass(frozen=True)
class Lost:
    """A job that gave no result."""

    kind: Kind  # CRASH or HANG; EXCEPTION if `work` raised
    message: str


@dataclass
class _Worker(Generic[Job]):
    job: Job
    process: Any
    pipe: Connection
    slot: int
    deadline: float


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _serve(
    work: Callable[[Job, Progress], Any], job: Job, pipe: Connection, environment: dict[str, str]
) -> None:
    os.setpgid(0, 0)  # out of Ctrl-C's reach, and killed together with whatever it starts
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    try:
        result = work(job, lambda event: pipe.send((False, event)))
    except UsageError as error:
        result = Lost(Kind.EXCEPTION, str(error))
    except Exception as error:
        if os.environ.get("KERNELGAUGE_TRACEBACK"):
            raise
        result = Lost(Kind.EXCEPTION, describe(error))
    pipe.send((True, result))


def _stop(worker: _Worker[Any], grace_s: float = 0.0) -> None:
    worker.process.join(grace_s)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.process.pid, signal.SIGKILL)
    worker.process.kill()
    worker.process.join()
    worker.pipe.close()


def _cause_of_death(worker: _Worker[Any]) -> Lost:
    worker.process.join(5)
    code = worker.process.exitcode
    if code is not None and code < 0:
        return Lost(Kind.CRASH, f"the process was killed by {signal.Signals(-code).name}")
    return Lost(Kind.CRASH, f"the process ended with exit code {code}")


def _context(fresh: bool) -> Any:
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    if not fresh:
        context.set_forkserver_preload(_PRELOADED)
    return context


def warm_up() -> None:
    """Start the fork server now, so that it imports torch while the caller does."""
    from multiprocessing import forkserver

    _context(fresh=False)
    forkserver.ensure_running()


def _environment(slot: int, gpus: int) -> dict[str, str]:
    environment = dict(os.environ)
    if gpus:
        visible = environment.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot % gpus]
    return environment


def run_jobs(
    work: Callable[[Job, Progress], Result],
    jobs: Iterable[Job],
    *,
    workers: int = 1,
    stall_s: float = 300.0,
    fresh: bool = False,
    gpus: int = 0,
    on_progress: Callable[[Job, Any], None] | None = None,
    wanted: Callable[[Job], bool] = lambda _: True,
) -> Iterator[tuple[Job, Result | Lost]]:
    """Yield each job with its result, as they finish.

    `work(job, progress)` is a module-level function. A job that calls `progress` less often than
    every `stall_s` seconds is killed. `fresh` starts a new interpreter for each job, where the
    default is a fork. With `gpus`, each worker sees one of that many cards. A job that is not
    `wanted` when its turn comes is dropped. Leaving the loop kills the jobs that still run.
    """
    context, waiting = _context(fresh), deque(jobs)
    running: list[_Worker[Job]] = []

    def start(job: Job) -> None:
        slot = min(set(range(workers)) - {worker.slot for worker in running})
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(work, job, theirs, _environment(slot, gpus)))
        process.start()
        theirs.close()
        deadline = time.monotonic() + max(stall_s, _STARTUP_S)
        running.append(_Worker(job, process, ours, slot, deadline))

    def poll(worker: _Worker[Job]) -> tuple[bool, Any]:
        """Whether the job is over, and with what."""
        if not worker.pipe.poll():
            if not worker.process.is_alive() and not worker.pipe.poll():
                return True, _cause_of_death(worker)
            late = time.monotonic() > worker.deadline
            return late, Lost(Kind.HANG, f"no progress for {stall_s:g} s")
        try:
            over, message = worker.pipe.recv()
        except (EOFError, OSError):
            return True, _cause_of_death(worker)
        worker.deadline = time.monotonic() + stall_s
        if not over and on_progress:
            on_progress(worker.job, message)
        return over, message

    try:
        while waiting or running:
            while waiting and len(running) < workers:
                if wanted(job := waiting.popleft()):
                    start(job)
            wait([worker.pipe for worker in running], timeout=0.25 if running else 0)
            for worker in list(running):
                over, result = poll(worker)
                if over:
                    running.remove(worker)
                    _stop(worker, 0 if isinstance(result, Lost) else 2)  # time to flush its output
                    yield worker.job, result
    finally:
        for worker in running:
            _stop(worker)
