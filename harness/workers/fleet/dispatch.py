"""Spread jobs over like nodes. `Fleet.run_jobs` stands in for `pool.run_jobs`."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Final

from kernelgauge.model.findings import Kind
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.workers.fleet import cluster, node, survey
from kernelgauge.workers.fleet.shipment import pack
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.pool import Restarted
from kernelgauge.workers.sources import Sources

_ATTEMPTS: Final = 3
_POLL_S: Final = 1.0
_GPU_STEPS: Final = 10_000  # Ray counts a card in these


def _no_card(job: object) -> int:
    return 0


class Fleet:
    def __init__(self, ray: Any, device: str | None, warn: Callable[[str], None]) -> None:
        self._ray, self._warn = ray, warn
        self.device, nodes = cluster.survey(ray, device)
        self.nodes, remarks = survey.choose(nodes)
        self.cards = sum(node.cards for node in self.nodes)
        self.workers = sum(
            min(node.cores, node.cards * node.workers_per_card or node.cores) for node in self.nodes
        )
        for remark in remarks:
            warn(remark)

    def ship(self, sources: Sources, bundles: Path) -> None:
        """Call this before `run_jobs`."""
        self._bundles, self._shipment = bundles, self._ray.put(pack(sources, bundles))

    def _resources(self, on_card: bool, alone: bool) -> dict[str, float]:
        like = self.nodes[0]
        if not on_card:
            return {"num_cpus": like.cores if alone else 1}
        share = math.floor(_GPU_STEPS / like.workers_per_card) / _GPU_STEPS
        return {"num_cpus": 1, "num_gpus": 1 if alone else share}

    def _has_nodes(self) -> bool:
        alive = {node["NodeID"] for node in self._ray.nodes() if node["Alive"]}
        return any(node.id in alive for node in self.nodes)

    def _keep(self, ended: node.Ended) -> None:
        for name, content in ended.bundles.items():
            try:
                write_atomically(self._bundles / name, content)
            except OSError as error:
                self._warn(f"the bundle {name} could not be written: {error}")

    def run_jobs(
        self,
        work: Callable[..., Any],
        jobs: Iterable[Any],
        *,
        workers: int = 1,
        gpus: int = 0,
        cards_of: Callable[[Any], int] | None = None,
        most_on_cards: int = 0,
        alone: bool = False,
        on_progress: Callable[[Any, Any], None] = lambda job, message: None,
        wanted: Callable[[Any], bool] = lambda job: True,
        **options: Any,
    ) -> Iterator[tuple[Any, Any]]:
        """A job whose Ray worker or node is lost starts again, elsewhere if need be.

        A job gets a share of one card at most, and Ray itself keeps to `most_on_cards`.
        """
        ray, waiting = self._ray, jobs if isinstance(jobs, deque) else deque(jobs)
        attempts: Counter[int] = Counter()  # the lost ones, by the job's id
        workers = (self.cards if gpus else len(self.nodes)) if alone else workers
        running: dict[Any, Any] = {}  # the jobs, by their streams of messages

        def begin(job: Any) -> None:
            on_card = bool(cards_of(job) if cards_of else gpus)
            # Ray's own retry would leave out as many messages as the lost attempt had sent.
            task = ray.remote(node.serve).options(
                max_retries=0,
                **self._resources(on_card, alone),
                **cluster.on_nodes([node.id for node in self.nodes]),
            )
            own = options if on_card or not cards_of else {**options, "cards_of": _no_card}
            running[task.remote(self._shipment, work, job, own)] = job

        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    if attempts[id(job := waiting.popleft())] or wanted(job):
                        begin(job)
                ready, _ = ray.wait(list(running), timeout=_POLL_S) if running else ([], [])
                if running and not ready and not self._has_nodes():
                    waiting.extend(running.values())
                    while waiting:
                        lost = Lost(Kind.CRASH, "the cluster has lost all its nodes")
                        yield waiting.popleft(), lost
                    return
                for stream in ready:
                    job = running[stream] = running.pop(stream)  # last, so that all take turns
                    try:
                        batch = ray.get(next(stream))
                    except (ray.exceptions.RayError, StopIteration) as error:
                        del running[stream]
                        attempts[id(job)] += 1
                        if attempts[id(job)] < _ATTEMPTS:
                            self._warn("a worker of the cluster was lost, so its job runs again")
                            on_progress(job, Restarted())
                            waiting.appendleft(job)
                        else:
                            last = str(error).strip().rpartition("\n")[2]
                            why = f"the cluster lost {_ATTEMPTS} workers on this job: {last}"
                            yield job, Lost(Kind.CRASH, why)
                        continue
                    for message in batch:
                        if isinstance(message, node.Ended):
                            del running[stream]
                            self._keep(message)
                            yield job, message.result
                        else:
                            on_progress(job, message)
        finally:
            for stream in running:
                ray.cancel(stream, force=True)
