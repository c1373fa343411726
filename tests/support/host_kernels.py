"""Small kernels, with wrappers written for CUDA, that the bridge's tests share."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_one_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) + 1, mask=at < n)


@triton.jit
def accumulate_kernel(x_ptr, total_ptr, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 64)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total_ptr, tl.sum(tl.load(x_ptr + at, mask=at < n, other=0)))


@triton.jit
def fill_table_kernel(table_ptr, BLOCK: tl.constexpr):
    row = tl.load(table_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(row + tl.arange(0, BLOCK), tl.program_id(0) + 1.0)


def add_one(x, n=None):
    assert x.is_cuda and x.device.type == "cuda"
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    n = x.numel() if n is None else n
    with torch.cuda.device(x.device):
        add_one_kernel[(triton.cdiv(n, 16),)](x, out, n, BLOCK=16)
    return out


def tuned_sum(*blocks, **options):
    """An autotuner of its own, and a function that launches it."""
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    tuned = triton.autotune(configs, key=["n"], **options)(accumulate_kernel)

    def total(x, start=0.0):
        out = torch.full((), start, device=x.device)
        tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out.item()

    return tuned, total
