"""A small Triton op whose wrapper each test of the cost model writes for itself."""

import torch
import triton
import triton.language as tl

import kernelgauge as kg
from kernelgauge.measure.costs.plan import DryRunPlan

ROWS, COLS = 4096, 1024
TENSOR = ROWS * COLS * 4  # bytes


@triton.jit
def scale_kernel(x_ptr, weight_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + col, mask=col < cols)
    weight = tl.load(weight_ptr + col, mask=col < cols)
    tl.store(out_ptr + row * cols + col, x * weight, mask=col < cols)


def scale(x, weight, out=None):
    out = torch.empty_like(x) if out is None else out
    scale_kernel[(len(x),)](x, weight, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out


def build(make, rows, cols):
    return {
        "x": make.tensor(rows, cols, contiguous=True),
        "weight": make.tensor(cols, contiguous=True),
    }


def declare(kernel, builder=build, workload=None, **options):
    return kg.op(
        kernel=kernel,
        reference=lambda x, weight, **_: x * weight,
        params={"rows": kg.size(1, 8), "cols": kg.size(1, 64)},
        dtypes=[torch.float32],
        workloads=[workload or {"rows": ROWS, "cols": COLS}],
        **options,
    )(builder)


def plan_for(kernel, builder=build, workload=None, **options):
    op = declare(kernel, builder, workload, **options)
    return DryRunPlan(op, op.workloads[0].params, torch.float32)


def by_metric(figures, phase="forward"):
    return {figure.metric: figure for figure in figures if figure.phase == phase}
