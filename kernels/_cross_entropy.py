"""Cross entropy from logits, which are read once in each pass and never overwritten."""

from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._checks import check_choice, check_rows, check_tensor
from kernelgauge.kernels._launch import as_rows, ceil_div, launcher, row_tile
from kernelgauge.kernels._tiles import (
    LANE_WIDTH,
    MINUS_INF,
    finite_or_zero,
    fold_chunk,
    fold_lanes,
    in_lanes,
    load_float,
    load_per_row,
    tile_rows,
)

CHUNK = 4096


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def _cross_entropy_forward_kernel(
    logits_ptr: tl.tensor, stride: tl.int64, target_ptr: tl.tensor,
    loss_ptr: tl.tensor, stats_ptr: tl.tensor,
    rows: tl.int64, classes: tl.int32, ignore_index: tl.int64, smoothing: tl.float32,
    SMOOTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    target = load_per_row(target_ptr, 1, tl.program_id(0), rows, ROWS)
    counted = (row < rows) & (target != ignore_index)
    logit_rows = logits_ptr + row * stride

    total = tl.zeros([ROWS, COLS // LANE_WIDTH], tl.float32)
    lane_peak = tl.full(total.shape, MINUS_INF, tl.float32)
    # The sum of (peak - logit). Summing the logits themselves would cancel if they are far from 0.
    shortfall, seen = tl.zeros_like(total), tl.zeros([1, COLS // LANE_WIDTH], tl.float32)
    for first in range(0, classes, COLS):
        col = first + tl.arange(0, COLS)[None, :]
        logits = load_float(logit_rows + col, counted & (col < classes), MINUS_INF)
        before = finite_or_zero(lane_peak)
        lane_peak, total = fold_chunk(lane_peak, total, logits)
        if SMOOTH:
            now, real = finite_or_zero(lane_peak), in_lanes(col < classes)
            gaps = tl.where(real, now[:, :, None] - in_lanes(logits), 0.0)
            shortfall += seen * (now - before) + tl.sum(gaps, 2)
            seen += tl.sum(real.to(tl.float32), 2)
    peak, total = fold_lanes(lane_peak, total)

    in_range = (target >= 0) & (target < classes)
    loss = peak - load_float(logit_rows + target, counted & in_range)
    if SMOOTH:
        shortfall += seen * (finite_or_zero(peak) - finite_or_zero(lane_peak))
        loss = (1 - smoothing) * loss + smoothing * tl.sum(shortfall, 1, keep_dims=True) / classes
    # A target out of range cannot raise without a sync, so it spoils its loss and its gradient.
    total = tl.where(in_range, total, float("nan"))
    tl.store(loss_ptr + row, tl.where(counted, loss + tl.log(total), 0.0), mask=row < rows)
    tl.store(stats_ptr + 2 * row, peak, mask=row < rows)
    tl.store(stats_ptr + 2 * row + 1, total, mask=row < rows)


@triton.jit(do_not_specialize=["rows", "ignore_index", "dloss_stride"])
def _cross_entropy_backward_kernel(
    logits_ptr: tl.tensor, stride: tl.int64, target_ptr: tl.tensor, stats_ptr: tl.tensor,
    dloss_ptr: tl.tensor, dloss_stride: tl.int64, dlogits_ptr: tl.tensor,
    rows: tl.int64, classes: tl.int32, ignore_index: tl.int64, smoothing: tl.float32,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(classes, COLS)
    tile = tl.program_id(0) // blocks
    row = tile_rows(tile, ROWS)
    col = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)[None, :]
    target = load_per_row(target_ptr, 1, tile, rows, ROWS)
    peak = load_per_row(stats_ptr, 2, tile, rows, ROWS)
    total = load_per_row(stats_ptr + 1, 2, tile, rows, ROWS, 1)
    dloss = load_per_row(dloss_ptr, dloss_stride, tile, rows, ROWS)
    counted = (row < rows) & (target != ignore_index)
    logits = load_float(logits_ptr + row * stride + col, counted & (col < classes))
    wanted = tl.where(col == target, 1 - smoothing, 0.0) + smoothing / classes
    dlogits = tl.where(counted, (tl.exp(logits - peak) * (1 / total) - wanted) * dloss, 0.0)
    tl.store(dlogits_ptr + row * classes + col, dlogits, mask=(row < rows) & (col < classes))


@launcher("loss", "stats")
def _cross_entropy_forward(
    logits: Tensor, target: Tensor, loss: Tensor, stats: Tensor, ignore_index: int, smoothing: float
) -> None:
    if logits.numel():
        logits = as_rows(logits)
        rows, classes = logits.shape
        tile = row_tile(classes, CHUNK)
        _cross_entropy_forward_kernel[(ceil_div(rows, tile["ROWS"]),)](
            logits, logits.stride(0), target, loss, stats, rows, classes, ignore_index, smoothing,
            SMOOTH=smoothing > 0, **tile,
        )  # fmt: skip


@launcher("dlogits")
def _cross_entropy_backward(
    logits: Tensor, target: Tensor, stats: Tensor, dloss: Tensor, dlogits: Tensor,
    ignore_index: int, smoothing: float,
) -> None:  # fmt: skip
    if logits.numel():
        logits, dloss = as_rows(logits), dloss.reshape(-1)
        rows, classes = logits.shape
        tile = row_tile(classes, CHUNK)
        grid = (ceil_div(rows, tile["ROWS"]) * ceil_div(classes, tile["COLS"]),)
        _cross_entropy_backward_kernel[grid](
            logits, logits.stride(0), target, stats, dloss, dloss.stride(0), dlogits,
            rows, classes, ignore_index, smoothing, **tile,
        )  # fmt: skip


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, smoothing: float
    ) -> Tensor:
        loss = logits.new_empty(target.shape, dtype=torch.float32)
        # The maximum and the sum stay apart: their log-sum-exp would round the sum away.
        stats = loss.new_empty(*target.shape, 2)
        _cross_entropy_forward(logits, target, loss, stats, ignore_index, smoothing)
        ctx.save_for_backward(logits, target, stats)
        ctx.ignore_index, ctx.smoothing = ignore_index, smoothing
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> Any:
        logits, target, stats = ctx.saved_tensors
        dlogits = logits.new_empty(logits.shape)
        _cross_entropy_backward(
            logits, target, stats, dloss, dlogits, ctx.ignore_index, ctx.smoothing
        )
        return dlogits, None, None, None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The float32 loss of `logits` [..., classes] against the class indices `target` [...].

    A target that is neither a class nor `ignore_index` gives NaN.
    """
    check_rows("logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError("logits must have at least one class")
    integers = [torch.int64, torch.int32]
    check_tensor("target", target, logits.shape[:-1], dtypes=integers, beside=logits)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], not {label_smoothing}")
    loss = _CrossEntropy.apply(logits, target.contiguous(), ignore_index, float(label_smoothing))
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / (target != ignore_index).sum()
