"""Column sums that are kept in a bfloat16 buffer, and so are rounded once for each row."""

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _add_rows_kernel(x_ptr, total_ptr, rows):
    column = tl.arange(0, 128)
    for row in range(rows):
        total = tl.load(total_ptr + column).to(tl.float32) + tl.load(x_ptr + row * 128 + column)
        tl.store(total_ptr + column, total)  # the guilty line


def column_sums(x, dtype):
    total = x.new_zeros(128, dtype=dtype)
    _add_rows_kernel[(1,)](x, total, len(x))
    return total.to(x.dtype)


def rows_of(make, rows):
    return {"x": make.tensor(rows, 128, contiguous=True)}


# Only the workload has enough rows to show it, and its values are normal ones.
OPTIONS = dict(
    reference=lambda x: x.sum(0),
    params={"rows": kg.size(1, 3)},
    workloads=[{"rows": 64}],
    dtypes=["bfloat16"],
)
kg.op(name="broken", kernel=lambda x: column_sums(x, x.dtype), **OPTIONS)(rows_of)
kg.op(name="fixed", kernel=lambda x: column_sums(x, torch.float32), **OPTIONS)(rows_of)
