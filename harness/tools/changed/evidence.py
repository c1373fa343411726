"""Compare what ops do on the two sides of a change. Nothing here imports torch."""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from kernelgauge.model.op import OpRef
from kernelgauge.tools.changed.observation import ObservationJob, Observed, observe
from kernelgauge.workers import pool
from kernelgauge.workers.checkout import Checkout
from kernelgauge.workers.devices import count_gpus
from kernelgauge.workers.isolation import Lost

_MOST_WORKERS: Final = 8
_PRELOADED: Final = frozenset({"kernelgauge", "torch", "triton", "numpy"})

Sides = dict[bool, Observed | Lost]  # by `is_base`


def _first_import(ref: OpRef) -> str:
    """The package that loading an op imports before it does anything else, or else ""."""
    file = Path(ref.file)
    if ref.module or file.with_name("__init__.py").exists():
        return ""
    for statement in ast.parse(file.read_bytes()).body:
        match statement:
            case ast.Expr(value=ast.Constant()):
                names = []
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(name), level=0):
                names = [name]
            case _:
                break
        for package in (name.partition(".")[0] for name in names):
            if package not in _PRELOADED and package not in sys.stdlib_module_names:
                return package
    return ""


def _jobs(
    refs: Sequence[OpRef], checkout: Checkout, device: str, parts: int
) -> Iterator[ObservationJob]:
    """Ops whose files begin with the same import share it, since it takes most of their time."""
    for is_base in (True, False):
        groups = defaultdict(list)
        for ref in refs:
            there = checkout.counterpart_of(ref) if is_base else ref
            groups[Path(there.file).parent, _first_import(there)].append(ref)
        for (_, package), group in groups.items():
            for part in range(min(parts, len(group))):
                yield ObservationJob(group[part::parts], package, checkout, is_base, device)


def gather(refs: Sequence[OpRef], checkout: Checkout, device: str) -> dict[str, Sides]:
    """The keys of the result are the ops' labels."""
    cards = count_gpus() if refs else 0
    if cards:  # CUDA does not survive a fork, so no import is shared
        workers = 2
        jobs = [
            ObservationJob([ref], None, checkout, is_base, device)
            for ref in refs
            for is_base in (True, False)
        ]
    else:
        workers = min(max(len(os.sched_getaffinity(0)), 2), _MOST_WORKERS)
        jobs = list(_jobs(refs, checkout, "cpu", parts=workers // 2))
    sides: dict[str, Sides] = defaultdict(dict)
    for job, found in pool.run_jobs(observe, jobs, workers=workers, gpus=cards):
        for ref in job.refs:
            sides[ref.label][job.is_base] = found if isinstance(found, Lost) else found[ref.label]
    return sides
