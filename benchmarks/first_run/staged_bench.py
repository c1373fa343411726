"""`bench` in two halves: verification and costs now, and all that reads a clock later.

`bench` hands its jobs to a function. The first half gives it one that records what the untimed jobs
say and skips the others. The second half plays that back, and runs the timed jobs. So `bench` alone
still decides what may be timed.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

from first_run import turns
from kernelgauge.bench.plan import BenchSettings, Verified
from kernelgauge.bench.record import Card
from kernelgauge.bench.scheduler import bench
from kernelgauge.bench.worker import Task, measure_card
from kernelgauge.model.op import OpRef
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.reports.store.schema import REFERENCE, Run
from kernelgauge.workers import pool

JUDGES_AGAIN: Final = "judging the configs"  # how `confirm` says that it has begun


@dataclass(frozen=True)
class _Event:
    job: int  # its index in its batch
    content: Any
    is_result: bool  # If not, it is a message from the job.


def _is_host_timing(jobs: Sequence[Any]) -> bool:
    return any(getattr(job, "task", None) == Task.HOST for job in jobs)


class StagedBench:
    def __init__(self, refs: Sequence[OpRef], settings: BenchSettings, is_brief: bool) -> None:
        """A brief one times neither the host nor the reference."""
        self._refs, self._settings, self._is_brief = refs, settings, is_brief
        self._batches: list[list[_Event]] = []
        self._card_file: Path | None = None
        self.has_something_to_time = False

    def verify(self) -> Run:
        return bench(self._refs, self._settings, fleet=self._record)

    def time(self, card_file: Path | None) -> Run:
        """The processes of one call share the card's roofline by way of `card_file`."""
        self._card_file = card_file
        return bench(self._refs, self._settings, fleet=self._play_back)

    def _run(self, work: Callable[..., Any], jobs: Sequence[Any], **options: Any) -> Iterator[Any]:
        # New interpreters take seconds to import torch, and serve only to make processes differ.
        if self._settings.processes == 1:
            options["start"] = pool.Start.SERVER
        return pool.run_jobs(work, jobs, **options)

    def _record(
        self, work: Callable[..., Any], given: Iterable[Any], **options: Any
    ) -> Iterator[tuple[Any, Any]]:
        jobs = list(given)
        if options.get("alone") or _is_host_timing(jobs):
            self.has_something_to_time = True
            return
        events: list[_Event] = []
        self._batches.append(events)
        index = {id(job): at for at, job in enumerate(jobs)}
        on_progress = options.get("on_progress", lambda job, message: None)

        def hear(job: Any, message: Any) -> None:
            if self._is_brief and isinstance(message, Verified):
                subjects = tuple(name for name in message.subjects if name != REFERENCE)
                message = replace(message, subjects=subjects)
            events.append(_Event(index[id(job)], message, is_result=False))
            on_progress(job, message)

        for job, result in self._run(work, jobs, **options | {"on_progress": hear}):
            events.append(_Event(index[id(job)], result, is_result=True))
            yield job, result

    def _play_back(
        self, work: Callable[..., Any], given: Iterable[Any], **options: Any
    ) -> Iterator[tuple[Any, Any]]:
        jobs = list(given)
        if work is measure_card:
            yield None, self._card(options)
        elif _is_host_timing(jobs) and self._is_brief:
            return
        elif options.get("alone") or _is_host_timing(jobs) or not self._batches:
            yield from self._run(work, jobs, **self._ending_the_turn_early(options))
        else:
            for event in self._batches.pop(0):
                if event.is_result:
                    yield jobs[event.job], event.content
                elif "on_progress" in options:
                    options["on_progress"](jobs[event.job], event.content)

    def _ending_the_turn_early(self, options: dict[str, Any]) -> dict[str, Any]:
        """After its timing, a worker may judge the configs that won. That can take a minute.

        It takes the card's lock for each trial, so it cannot disturb the next script's timing.
        """

        def hear(job: Any, message: Any) -> None:
            if isinstance(message, str) and message.startswith(JUDGES_AGAIN):
                turns.end_turn()
            options["on_progress"](job, message)

        return options | {"on_progress": hear} if self._is_brief else options

    def _card(self, options: dict[str, Any]) -> Any:
        if self._card_file is not None and self._card_file.exists():
            return pickle.loads(self._card_file.read_bytes())
        [(_, card)] = self._run(measure_card, [None], **options)
        if self._card_file is not None and isinstance(card, Card) and card.roofline:
            write_atomically(self._card_file, pickle.dumps(card))
        return card
