"""Where a command's jobs run: on this machine, or on a fleet."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kernelgauge.cli import common
from kernelgauge.reports.store.metrics import plural

if TYPE_CHECKING:
    from kernelgauge.reports.store.schema import Run
    from kernelgauge.workers.catalog import Catalog
    from kernelgauge.workers.fleet.dispatch import Fleet
    from kernelgauge.workers.pool import RunJobs


def _warn(sentence: str) -> None:
    common.errors.print(f"warning: {sentence}", style="yellow")


class Machines:
    def __init__(self, fleet: Fleet | None = None, run_jobs: RunJobs | None = None) -> None:
        """With no fleet, `run_jobs` may stand in for the pool's."""
        self._fleet = fleet
        self.run_jobs: RunJobs | None = fleet.run_jobs if fleet else run_jobs
        self.cores = sum(node.cores for node in fleet.nodes) if fleet else common.cores()

    def catalog(self, options: Mapping[str, Any]) -> Catalog:
        """The ops are found on this machine, and a fleet is sent their code."""
        from kernelgauge.check.settings import CheckSettings
        from kernelgauge.workers.catalog import read_catalog

        targets, dtypes, fleet = options.get("targets"), options.get("dtype"), self._fleet
        if fleet is None:
            catalog = read_catalog(targets, options.get("device"), dtypes, run_jobs=self.run_jobs)
            if catalog.warning:
                _warn(catalog.warning)
            return catalog
        catalog = read_catalog(targets, "cpu", dtypes, with_sources=True)
        assert catalog.sources is not None
        fleet.ship(catalog.sources, options.get("bundles", CheckSettings.bundles))
        return replace(
            catalog,
            device=fleet.device,
            cards=fleet.cards,
            arch=fleet.nodes[0].arch,
            most_workers=fleet.workers,
        )

    def checkers(self, catalog: Catalog) -> int:
        """How many workers can check values for `bench`, which uses one card of this machine."""
        if self._fleet or not catalog.cards:
            return catalog.workers(self.cores)
        return min(self.cores, catalog.most_workers // catalog.cards)

    def with_hardware(self, run: Run) -> Run:
        """The run, with the hardware and the versions of the fleet's nodes, if they measured it."""
        if self._fleet is None:
            return run
        node = self._fleet.nodes[0]
        own = {name: getattr(node.machine, name) for name in ("cpu", "cores", "host", "system")}
        return replace(
            run, machine=replace(run.machine, **own), versions={**run.versions, **node.versions}
        )


@contextlib.contextmanager
def machines_for(options: Mapping[str, Any]) -> Iterator[Machines]:
    if "ray" not in options:
        yield Machines()
        return
    from kernelgauge.workers.fleet.cluster import connected
    from kernelgauge.workers.fleet.dispatch import Fleet

    with connected(options["ray"]) as ray:
        fleet = Fleet(ray, options.get("device"), _warn)
        common.errors.print(f"On {plural(len(fleet.nodes), 'node')}: {fleet.nodes[0].kind}")
        yield Machines(fleet)
