"""Top-k: where scores tie, any of their indices is right.

`select` compares the values alone, and a property checks that the indices lead to them.
"""

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _top_k(x_ptr, values_ptr, indices_ptr, cols, K: tl.constexpr, BLOCK: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + col, mask=col < cols, other=float("-inf")).to(tl.float32)
    for rank in range(K):
        best = tl.max(x)
        index = tl.max(tl.where(x == best, col, -1))  # the last of a tie, unlike torch
        tl.store(values_ptr + row * K + rank, best)
        tl.store(indices_ptr + row * K + rank, index)
        x = tl.where(col == index, float("-inf"), x)


def triton_top_k(x, k):
    rows, cols = x.shape
    if k > cols:
        raise ValueError(f"k is {k}, but a row has {cols} scores")
    values, indices = x.new_empty(rows, k), x.new_empty(rows, k, dtype=torch.int64)
    _top_k[(rows,)](x.contiguous(), values, indices, cols, k, triton.next_power_of_2(cols))
    return values, indices


def indices_lead_to_the_values(inputs, result):
    values, indices = result
    assert torch.equal(inputs["x"].gather(1, indices), values)
    assert indices.sort().values.diff().all(), "an index is repeated"


@kg.op(
    kernel=triton_top_k,
    reference=lambda x, k: torch.topk(x, k),
    select=lambda result, inputs: result[0],
    properties=[indices_lead_to_the_values],
    params={"rows": kg.size(0, 16), "cols": kg.size(1, 256), "k": [2, 1, 8]},
    rejects=[kg.rejects(ValueError, when=lambda cols, k, **_: k > cols)],
    workloads=[{"rows": 32768, "cols": 128, "k": 8, "dtype": "float32"}],
)
def top_k(make, rows, cols, k):
    return {"x": make.tensor(rows, cols), "k": k}
