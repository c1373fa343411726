"""What to benchmark, and the messages between `bench` and its workers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import torch

from kernelgauge.bench.approval import Approval
from kernelgauge.measure.timing.measure import Measured
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.model.case import Case
from kernelgauge.model.gpus import DEFAULT_TARGETS
from kernelgauge.model.op import Op, OpRef, dtype_name, format_params, without_addresses
from kernelgauge.reports.store.schema import Note

FINDING: Final = "finding"
UNCHECKED: Final = "unchecked"
ERROR: Final = "error"
INFO: Final = "info"
KNOWN: Final = "known"  # the kind of a note about a finding that `kg.known` expects
NOT_COMPARED: Final = "not_compared"  # the kind of a note about a `kg.baseline`


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    device: str = "cpu"
    dtypes: tuple[torch.dtype, ...] | None = None
    workloads: tuple[str, ...] = ()  # keep those whose params, as printed, contain any of these
    targets: tuple[str, ...] = DEFAULT_TARGETS  # the architectures to compile for
    gpu: str = ""  # if one is named, each op is measured as if it were for that card alone
    sweeps: bool = True  # count compiles and fit the host's growth
    processes: int = 5  # each time is measured in this many processes
    jobs: int = 1  # workers for the tasks that can run in parallel
    checkers: int = 0  # workers that check on one card; 0 means `jobs`
    memory_cap: float | None = None  # see `CheckSettings`
    card: str = ""  # the card that all device times must come from, once it is known
    rule: Rule = field(default_factory=Rule)


@dataclass(frozen=True)
class Cell:
    """One workload of one op in one dtype."""

    ref: OpRef
    index: int  # among the op's workloads
    workload: str
    dtype: torch.dtype
    swept: bool  # whether other sizes are tried too, which only a workload's first dtype gets
    gpus: tuple[str, ...] = ()  # the op's GPUs, or the one that the user named

    @property
    def key(self) -> tuple[str, str, str]:
        return self.ref.label, self.workload, dtype_name(self.dtype)

    def case(self, op: Op) -> Case:
        return Case(op.workloads[self.index].params, self.dtype)

    def place(self) -> dict[str, Any]:
        return dict(zip(("op", "workload", "dtype"), self.key, strict=True))

    def note(self, level: str, message: str, kind: str = "") -> Note:
        return Note(level=level, message=message, kind=kind, **self.place())


@dataclass(frozen=True)
class Verified:
    """Which of a cell's subjects may be timed. A later message replaces an earlier one."""

    cell: Cell
    subjects: tuple[str, ...]
    launched: bool  # the kernel is a Triton or a CUDA one
    products: int = 0  # see `Ledger`
    # By subject, on a GPU: the judged calls that its timed call must match.
    approvals: Mapping[str, Approval] = field(default_factory=dict)
    needs_nvidia: bool = False  # It launches CUDA C++, so it is compiled for no other maker's card.


@dataclass(frozen=True)
class Reviewed:
    """A timing process has judged a subject again. With no approval, all its times are void."""

    cell: Cell
    subject: str
    approval: Approval | None


@dataclass(frozen=True)
class Sampled:
    """One process's samples of one subject."""

    cell: Cell
    phase: str
    subject: str
    clock: str
    measured: Measured
    compared: bool = True


# Sends a record to `bench`. A string says what is going on, and shows that the worker lives.
Emit = Callable[[Any], None]


def cells_of(ref: OpRef, op: Op, settings: BenchSettings) -> list[Cell]:
    cells: dict[tuple[str, torch.dtype], Cell] = {}
    for index, workload in enumerate(op.workloads):
        label = without_addresses(format_params(workload.params))
        if settings.workloads and not any(_mentions(label, text) for text in settings.workloads):
            continue
        wanted = settings.dtypes or workload.dtypes
        dtypes = [dtype for dtype in workload.dtypes if dtype in wanted]
        for dtype in dtypes:
            cell = Cell(
                ref,
                index,
                label,
                dtype,
                swept=settings.sweeps and dtype == dtypes[0],
                gpus=(settings.gpu,) if settings.gpu else op.gpus,
            )
            cells.setdefault((label, dtype), cell)
    return list(cells.values())


def _mentions(label: str, text: str) -> bool:
    """Whether the label has each comma-separated part whole: `rows=16` is not in `rows=16384`."""
    plain = re.sub(r"[\s'\"]", "", label)
    parts = re.sub(r"[\s'\"]", "", text).split(",")
    return all(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", plain) for part in parts)
