"""What ahead-of-time compilation and the dry run show of the bundled kernels. Needs no GPU.

    python benchmarks/kernel_targets.py [OP...]

Prints a Markdown table with a row for each workload and another of the matrix kernels' main loops,
and exits 1 if a target is missed.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hopper_code import main_loops

from kernelgauge.bench.plan import INFO, BenchSettings
from kernelgauge.bench.scheduler import bench
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.model.gpus import targets_of
from kernelgauge.model.op import Op
from kernelgauge.reports.store.metrics import ACCURACY
from kernelgauge.reports.store.schema import Cost
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover

MOST_BYTES = 1.15
WIDE_BITS = 128
HALF_WIDE_BITS = 64  # AdamW takes four 16-bit values beside four of its float32 state
WGMMA = 2  # on the `tensor_cores` scale
MEMORY_BOUND = (
    "adamw",
    "cross_entropy",
    "layer_norm",
    "paged_attention",
    "rms_norm",
    "softmax",
    "swiglu",
)
FORWARD_ONLY = ("adamw", "paged_attention")
MATRIX_KERNELS = (
    "_attention_",
    "_fp8_product_kernel",
    "_grouped_kernel",
    "_linear_kernel",
    "_weight_gradient_kernel",
)
# These move a few values a token or a tensor, to or from scattered places.
BOOKKEEPING = ("_adamw_advance_kernel", "_route_", "_count_pairs_kernel", "_place_pairs_kernel")
# These write a value or two for each row that they read, or one row for many.
REDUCTIONS = ("_cross_entropy_forward_kernel", "_norm_row_sums_kernel", "_paged_merge_kernel")

COLUMNS = (
    "Op", "Workload", "Compiles and fits", "Registers", "Spills", "Accesses", "wgmma",
    "Bytes / least, forward", "backward",
)  # fmt: skip


def on_hopper(costs: list[Cost], metric: str) -> list[Cost]:
    return [cost for cost in costs if cost.target == "sm_90" and cost.metric == metric]


def fitting_targets(costs: list[Cost], targets: Sequence[str]) -> list[str]:
    """Those for which every kernel that any target has was built."""
    kernels = {target: {c.kernel for c in costs if c.target == target} for target in targets}
    every = set().union(*kernels.values())
    return [target for target, built in kernels.items() if every and built == every]


def narrowest_access(costs: list[Cost]) -> float | None:
    stores = [c for c in on_hopper(costs, "store_width") if not c.kernel.startswith(REDUCTIONS)]
    accesses = [*on_hopper(costs, "access_width"), *stores]
    return min((c.value for c in accesses if not c.kernel.startswith(BOOKKEEPING)), default=None)


def byte_ratio(costs: list[Cost], phase: str) -> tuple[float, bool] | None:
    """Bytes moved over the least possible, and whether that is owed to a second pass over rows."""
    moved = [c for c in costs if c.phase == phase and c.metric in ("bytes_read", "bytes_written")]
    if not moved:
        return None
    least = sum(cost.least or 0 for cost in moved)
    read = next(cost for cost in moved if cost.metric == "bytes_read")
    return sum(cost.value for cost in moved) / least, "in 2 passes" in read.detail


def bytes_cell(op: str, costs: list[Cost], phase: str) -> tuple[str, bool]:
    if op not in MEMORY_BOUND or (op in FORWARD_ONLY and phase == "backward"):
        return "", True
    if (found := byte_ratio(costs, phase)) is None:
        return "not counted", False
    ratio, twice = found
    if not twice:
        return f"{ratio:.2f}", ratio <= MOST_BYTES
    # A row too long to hold must be read twice, and is held to the same margin over that.
    least = {c.metric: c.least or 0 for c in costs if c.phase == phase}
    floor = 1 + least["bytes_read"] / (least["bytes_read"] + least["bytes_written"])
    return f"{ratio:.2f} (two passes)", ratio <= MOST_BYTES * floor


def cells(op: str, costs: list[Cost], targets: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """The text of each column after the workload, and whether it meets its target."""
    fitting = fitting_targets(costs, targets)
    yield f"{len(fitting)} of {len(targets)}", len(fitting) == len(targets)
    yield f"{max((c.value for c in on_hopper(costs, 'registers')), default=0):.0f}", True
    spills = sum(cost.value for cost in on_hopper(costs, "spills"))
    yield f"{spills:.0f}", spills == 0
    width = narrowest_access(costs)
    yield f"{width or 0:.0f} bits", (width or 0) >= (HALF_WIDE_BITS if op == "adamw" else WIDE_BITS)
    matrix = [c for c in on_hopper(costs, "tensor_cores") if c.kernel.startswith(MATRIX_KERNELS)]
    if op in MEMORY_BOUND:
        yield "", True
    else:
        met = bool(matrix) and all(cost.value >= WGMMA for cost in matrix)
        yield "yes" if met else "no", met
    yield bytes_cell(op, costs, "forward")
    yield bytes_cell(op, costs, "backward")


def sizes_of(workload: str) -> str:
    """The whole numbers of a workload, and the options that are switched on."""
    pairs = (item.partition("=")[::2] for item in workload.split(", "))
    shown = [(name, value) for name, value in pairs if value.isdigit() or value == "True"]
    return ", ".join(name if value == "True" else f"{name} {value}" for name, value in shown)


def print_main_loops(ops: Sequence[Op]) -> int:
    """Those of each op's first config, at all its workloads. Returns how many lack TMA."""
    missed = 0
    print("\n| Op | Kernel | TMA | Instructions a trip | GMMA | Instructions per GMMA |")
    print(f"{'|---' * 6}|")
    for op in ops:
        kernels = defaultdict(list)
        for workload in op.workloads:
            for loop in main_loops(DryRunPlan(op, workload.params, workload.dtypes[0])):
                kernels[loop.kernel].append(loop)
        for kernel, loops in kernels.items():
            tma = all(loop.tma for loop in loops)
            missed += not tma
            spans = (
                span([loop.instructions for loop in loops]),
                span([loop.products for loop in loops]),
                span([round(loop.instructions / loop.products) for loop in loops]),
            )
            texts = f"`{op.name}`", f"`{kernel}`", "yes" if tma else "**no: missed**", *spans
            print(f"| {' | '.join(texts)} |")
    return missed


def span(values: Sequence[int]) -> str:
    return " to ".join(map(str, sorted({min(values), max(values)})))


def main() -> int:
    settings = BenchSettings(processes=0, sweeps=False, jobs=len(os.sched_getaffinity(0)))
    refs = discover(sys.argv[1:])
    run = bench(refs, settings)
    ops = [load(ref) for ref in refs]
    targets = {op.name: list(targets_of(op.gpus)) for op in ops}
    workloads = defaultdict(list)
    for cost in run.costs:
        if cost.metric != ACCURACY:  # measured at a small size of its own
            workloads[cost.op, cost.workload, cost.dtype].append(cost)

    missed = 0
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for (op, workload, dtype), costs in workloads.items():
        row = list(cells(op, costs, targets[op]))
        missed += sum(not met for _, met in row)
        texts = [text if met else f"**{text}: missed**" for text, met in row]
        print(f"| `{op}` | {sizes_of(workload)}, {dtype} | {' | '.join(texts)} |")
    missed += print_main_loops([op for op in ops if op.name not in MEMORY_BOUND])
    problems = [note for note in run.notes if note.level != INFO]
    for note in problems:
        print(f"\n{note.op} ({note.workload}): {note.message}")
    print(f"\nTriton {run.versions['triton']}: {missed} missed, {len(problems)} other problems.")
    return 1 if missed or problems else 0


if __name__ == "__main__":
    sys.exit(main())
