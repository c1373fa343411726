"""Find the ops of a run in a worker, so that the parent imports neither torch nor users' code."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgauge.model.declare import parse_dtypes
from kernelgauge.model.errors import UsageError
from kernelgauge.model.op import Op, OpRef, dtype_name
from kernelgauge.workers import pool
from kernelgauge.workers.devices import (
    arch_of,
    count_gpus,
    fallback_warning,
    hide_cards,
    resolve_device,
    workers_per_card,
)
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.modules import BrokenModule, load, sources
from kernelgauge.workers.sources import Sources
from kernelgauge.workers.targets import find_ops


@dataclass(frozen=True)
class OpSummary:
    """What it takes to plan an op's check."""

    ref: OpRef
    file: str
    dtypes: tuple[str, ...]
    devices: tuple[str, ...] | None
    tolerances: tuple[str, ...]
    guarantees: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    unreached: str = ""  # under `--changed`, a clause that says why it is skipped

    @classmethod
    def of(cls, ref: OpRef, op: Op) -> "OpSummary":
        tolerances = tuple(f"{name or 'all results'}: {tol}" for name, tol in op.tolerance.items())
        return cls(
            ref,
            str(op.file),
            tuple(map(dtype_name, op.dtypes)),
            op.devices,
            tolerances,
            tuple(map(str, op.guarantees)),
            op.gpus,
        )


@dataclass(frozen=True)
class Catalog:
    ops: Sequence[OpSummary]
    broken: Sequence[BrokenModule]
    device: str  # "cpu" or "cuda"
    cards: int  # the GPUs in use
    dtypes: tuple[str, ...] | None  # those that were asked for, by their full names
    arch: str = ""  # of the GPUs in use
    most_workers: int = 0  # that their memory allows
    warning: str = ""
    sources: Sources | None = None  # if they were asked for

    def workers(self, cores: int) -> int:
        return max(self.cards, min(cores, self.most_workers or cores))

    @property
    def refs(self) -> list[OpRef]:
        """The ops that are to run."""
        return [op.ref for op in self.ops if not op.unreached]


_Query = tuple[Sequence[str] | None, str | None, Sequence[str] | None, bool]


def _read(query: _Query, _: pool.Emit) -> Catalog:
    targets, asked_device, asked_dtypes, with_sources = query
    if asked_device == "cpu":
        hide_cards()
    device = resolve_device(asked_device)
    dtypes = tuple(map(dtype_name, parse_dtypes(asked_dtypes) or ()))
    refs, broken = find_ops(targets)
    ops = [OpSummary.of(ref, load(ref)) for ref in refs]
    cards = count_gpus() if device == "cuda" else 0
    return Catalog(
        ops,
        broken,
        device,
        cards,
        dtypes or None,
        arch_of(device),
        cards and cards * workers_per_card(),
        fallback_warning(asked_device),
        sources() if with_sources else None,
    )


def read_catalog(
    targets: Sequence[str] | None,
    device: str | None,
    dtypes: Sequence[str] | None,
    *,
    with_sources: bool = False,
    run_jobs: pool.RunJobs | None = None,
) -> Catalog:
    [(_, catalog)] = (run_jobs or pool.run_jobs)(_read, [(targets, device, dtypes, with_sources)])
    if isinstance(catalog, Lost):
        raise UsageError(catalog.message)
    return catalog
