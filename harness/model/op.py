"""The record of facts about one op, which feeds every check and benchmark."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelgauge.model.gpus import default_among
from kernelgauge.model.guarantees import BatchInvariant, Guarantee
from kernelgauge.model.options import Known, Predicate, Rejects, Tolerance

if TYPE_CHECKING:
    import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def format_params(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in params.items())


def without_addresses(label: str) -> str:
    """An address in an object's repr would make the label a new one in each process."""
    return re.sub(r" at 0x[0-9a-f]+", "", label)


@dataclass(frozen=True)
class Workload:
    params: Mapping[str, Any]  # complete: those left out have their first choice
    dtypes: tuple[torch.dtype, ...]  # the one it names, or all of the op's


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    file: Path  # where it is declared
    line: int
    module: str  # `__name__` of the declaring module
    builder: Callable[..., Mapping[str, Any]]
    kernel: Callable[..., Any]
    reference: Callable[..., Any] | None
    params: Mapping[str, Any]  # name -> Size, tuple of choices, or Hypothesis strategy
    dtypes: tuple[torch.dtype, ...]
    mutates: tuple[str, ...]
    steps: int
    workloads: tuple[Workload, ...]
    baselines: Mapping[str, Callable[..., Any]]
    clobbers: tuple[str, ...]  # input names, and perhaps UPSTREAM
    cases: tuple[Mapping[str, Any] | Path, ...]
    where: Predicate | None
    select: Callable[[Any, Mapping[str, Any]], Any] | None
    properties: tuple[Callable[[Mapping[str, Any], Any], object], ...]
    tolerance: Mapping[str, Tolerance]  # by result name; "" is the whole op
    known: tuple[Known, ...]
    rejects: tuple[Rejects, ...]
    devices: tuple[str, ...] | None
    guarantees: tuple[Guarantee, ...] = ()
    batches: tuple[BatchInvariant, ...] = ()  # the details of that guarantee
    gpus: tuple[str, ...] = ()  # the cards that it is for; empty for any
    contiguous_upstream: bool = False
    must_launch: bool = False
    dry_runs: tuple[Workload, ...] = ()  # sizes that are never measured
    headroom: float = 8  # no overflow or grid limit while one size of a workload grows this much

    @property
    def default_gpu(self) -> str:
        return default_among(self.gpus)

    @property
    def unjudged(self) -> Op:
        """The op without its costly checks, for a run whose bits are held to those that passed."""
        return replace(self, reference=None, properties=())

    def __repr__(self) -> str:
        return f"<kernelgauge op {self.name}>"


@dataclass(frozen=True)
class OpRef:
    """Where to load an op from: what is sent to a worker process in the op's place."""

    name: str
    file: str
    module: str | None = None  # set if the file is imported by its module name
    prefix: str = ""  # as much of the file's path as tells the op from others of its name

    @property
    def label(self) -> str:
        """The name that results and run files show, which no other op of the run has."""
        return f"{self.prefix}::{self.name}" if self.prefix else self.name
