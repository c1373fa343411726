"""What the matrix kernels share: configs, tile order, the main loop and the weight gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgauge.kernels._checks import FLOATS
from kernelgauge.kernels._launch import ceil_div

# Row tiles that run side by side, so that they find each other's columns in the L2 cache.
BAND = tl.constexpr(8)


def tuned(
    halves: Sequence[Sequence[int]], floats: Sequence[Sequence[int]], key: list[str]
) -> Callable[[Any], Any]:
    """Autotune over `halves` or `floats`, by the width of the kernel's first argument.

    Each entry is BLOCK_M, BLOCK_N, perhaps BLOCK_K, then warps and stages. The first of a list is
    meant for Hopper, and the last fits 64 KB of shared memory. No token count belongs in `key`.
    """
    names = "BLOCK_M", "BLOCK_N", "BLOCK_K"
    configs = [
        triton.Config(dict(zip(names, blocks, strict=False)), num_warps=warps, num_stages=stages)
        for *blocks, warps, stages in (*halves, *floats)
    ]

    def for_dtype(configs: list[Any], arguments: dict[str, Any], **_: Any) -> list[Any]:
        wide = next(iter(arguments.values())).dtype == torch.float32
        return configs[len(halves) :] if wide else configs[: len(halves)]

    return triton.autotune(configs, key, prune_configs_by={"early_config_prune": for_dtype})


def tuned_matmul(*key: str) -> Callable[[Any], Any]:
    # Two warp groups of 64 x 256 are the widest wgmma there is. The smaller tiles leave room for
    # two programs a processor, which hides a long epilogue, and cut the waste on small matrices.
    halves = [(128, 256, 64, 8, 3), (128, 128, 64, 8, 3), (64, 128, 32, 4, 3)]
    return tuned(halves, [(64, 64, 32, 4, 2)], [*key, "PRECISION"])


def precision(tensor: Tensor) -> str:
    """How to multiply tiles of `tensor`: float32 is TF32 only if torch's own matmuls may be."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32" and torch.version.hip is None
    return "tf32" if allowed and tensor.dtype == torch.float32 else "ieee"


def autocast(*tensors: Any) -> list[Any]:
    """The operands of a matrix product, in the autocast dtype if autocast is on."""
    if not torch.is_autocast_enabled("cuda"):
        return list(tensors)
    dtype = torch.get_autocast_dtype("cuda")
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in tensors]


def with_unit_stride(tensor: Tensor) -> Tensor:
    """`tensor` if its matrices are stored by rows or by columns, or else a copy."""
    return tensor if 1 in tensor.stride()[-2:] else tensor.contiguous()


@triton.jit
def banded_tile(down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """This program's place among `down` x `across` tiles, walked band by band."""
    band, within = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    height = tl.minimum(down - band * BAND, BAND)
    return (band * BAND + within % height).to(tl.int64), (within // height).to(tl.int64)


@triton.jit
def product(
    a_rows: tl.tensor, a_live: tl.tensor, a_step: tl.tensor,
    b_cols: tl.tensor, b_live: tl.tensor, b_step: tl.tensor,
    length: tl.tensor, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float32 product of the rows that start at `a_rows` and the columns at `b_cols`."""
    k = tl.arange(0, BLOCK_K)
    a_step, b_step = tl.cast(a_step, tl.int64), tl.cast(b_step, tl.int64)
    a_ptrs = a_rows[:, None] + k[None, :] * a_step
    b_ptrs = b_cols[None, :] + k[:, None] * b_step
    total = tl.zeros([a_rows.shape[0], b_cols.shape[0]], tl.float32)
    for first in range(0, length, BLOCK_K):
        a = tl.load(a_ptrs, mask=a_live[:, None] & (k[None, :] < length - first), other=0.0)
        b = tl.load(b_ptrs, mask=b_live[None, :] & (k[:, None] < length - first), other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        a_ptrs += BLOCK_K * a_step
        b_ptrs += BLOCK_K * b_step
    return total


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), 0, 2, 1))


@triton.jit
def column_quarters(tile: tl.tensor) -> tl.tuple:
    """A tile in four parts, left to right. An epilogue on all of it at once would spill."""
    left, right = _halves(tile)
    first, second = _halves(left)
    third, fourth = _halves(right)
    return first, second, third, fourth


@tuned_matmul("outs", "ins")
@triton.jit(do_not_specialize=["rows"])
def _weight_gradient_kernel(
    dy_ptr: tl.tensor, dy_stride: tl.int64, x_ptr: tl.tensor, x_stride: tl.int64,
    offsets_ptr: tl.tensor, dweight_ptr: tl.tensor, rows: tl.int32, outs: tl.int32, ins: tl.int32,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(1).to(tl.int64)
    if offsets_ptr is None:
        share = tl.cdiv(tl.cdiv(rows, BLOCK_K), tl.num_programs(1)) * BLOCK_K
        first, beyond = group * share, tl.minimum((group + 1) * share, rows)
    else:
        first, beyond = tl.load(offsets_ptr + group), tl.load(offsets_ptr + group + 1)
    down, across = banded_tile(tl.cdiv(outs, BLOCK_M), tl.cdiv(ins, BLOCK_N))
    row, col = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)
    total = product(
        dy_ptr + first * dy_stride + row, row < outs, dy_stride,
        x_ptr + first * x_stride + col, col < ins, x_stride,
        (beyond - first).to(tl.int32), BLOCK_K, PRECISION,
    )  # fmt: skip
    at = (group * outs + row[:, None]) * ins + col[None, :]
    tl.store(dweight_ptr + at, total, mask=(row < outs)[:, None] & (col < ins)[None, :])


def launch_weight_gradient(dy: Tensor, x: Tensor, offsets: Tensor | None, dweight: Tensor) -> None:
    """Fill `dweight` [groups, outs, ins] with dy.T @ x over each group of rows.

    The groups lie between `offsets`, or are equal shares of the rows.
    """
    groups, outs, ins = dweight.shape
    if dweight.numel():
        _weight_gradient_kernel[
            lambda tile: (ceil_div(outs, tile["BLOCK_M"]) * ceil_div(ins, tile["BLOCK_N"]), groups)
        ](
            dy, dy.stride(0), x, x.stride(0), offsets, dweight, len(x), outs, ins,
            PRECISION=precision(x),
        )  # fmt: skip
