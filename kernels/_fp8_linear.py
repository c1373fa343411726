"""A matrix product in e4m3, with scales for each 128 terms of its sums, as DeepSeek-V3 has them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgauge.kernels._checks import check_rows, check_tensor
from kernelgauge.kernels._descriptors import ALIGNMENT
from kernelgauge.kernels._fp8_quantize import BLOCK, E4M3, check_card, quantize_into, scale_shape
from kernelgauge.kernels._launch import as_rows, ceil_div, dense, distinct, gradient_for, launcher
from kernelgauge.kernels._matmul import autocast, banded_tile
from kernelgauge.kernels._tiles import load_float


class _Operand(NamedTuple):
    values: Tensor  # e4m3 [rows, terms], aligned, and padded with zeros
    scale: Tensor  # for each `block_rows` x 128 of the values; by columns if that is 1
    block_rows: int


def _set_tiles(arguments: dict[str, Any]) -> None:
    arguments["a"].block_shape = [arguments["BLOCK_M"], BLOCK.value]
    arguments["b"].block_shape = [BLOCK.value, BLOCK.value]


# The sum and one block's product are both in registers, so a warp group holds at most 64 x 128.
# Programs of one warp group share a processor, and one scales while another multiplies.
@triton.autotune(
    [
        triton.Config({"BLOCK_M": rows}, num_warps=warps, num_stages=stages, pre_hook=_set_tiles)
        for rows, warps, stages in [(128, 8, 4), (64, 4, 3)]
    ],
    key=["cols", "SQUARE"],
)
@triton.jit(do_not_specialize=["a_across", "b_down", "b_across", "rows", "blocks"])
def _fp8_product_kernel(
    a: tl.tensor_descriptor, a_scale_ptr: tl.tensor, a_across: tl.int64,
    b: tl.tensor_descriptor, b_scale_ptr: tl.tensor, b_down: tl.int64, b_across: tl.int64,
    bias_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.int32, cols: tl.int32, blocks: tl.int32,
    SQUARE: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """a @ b.T. Each row of a has its own scales, and so has each of b unless SQUARE."""
    down, across = banded_tile(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.cdiv(cols, BLOCK))
    row, col = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK_M, BLOCK], tl.float32)
    for block in range(blocks):
        # An H100 sums fp8 products with about 14 bits, so it is given one block at a time.
        part = tl.dot(
            a.load([(down * BLOCK_M).to(tl.int32), block * BLOCK]),
            b.load([(across * BLOCK).to(tl.int32), block * BLOCK]).T,
        )
        a_scale = load_float(a_scale_ptr + row + block * a_across, row < rows)
        if SQUARE:
            b_scale = tl.load(b_scale_ptr + across * b_down + block * b_across)
            total += part * (a_scale * b_scale)[:, None]
        else:
            b_scale = load_float(b_scale_ptr + col + block * b_across, col < cols)
            total += part * a_scale[:, None] * b_scale[None, :]
    if bias_ptr is not None:
        total += load_float(bias_ptr + col, col < cols)[None, :]
    live = (row < rows)[:, None] & (col < cols)[None, :]
    tl.store(out_ptr + row[:, None] * cols + col[None, :], total, mask=live)


def _padded(matrix: Tensor) -> tuple[int, int]:
    return len(matrix), ceil_div(matrix.shape[1], ALIGNMENT) * ALIGNMENT


def _quantized(matrix: Tensor, block_rows: int = 1) -> _Operand:
    values = matrix.new_empty(_padded(matrix), dtype=E4M3)
    return _Operand(values, quantize_into(matrix, values, block_rows), block_rows)


def _weight_operand(weight: Tensor, scale: Tensor | None) -> _Operand:
    if scale is None:
        return _quantized(weight, BLOCK.value)
    if weight.stride(1) != 1 or weight.stride(0) % ALIGNMENT or weight.data_ptr() % ALIGNMENT:
        padded = weight.new_zeros(_padded(weight))
        padded[:, : weight.shape[1]] = weight
        weight = padded
    return _Operand(weight, scale, BLOCK.value)


def _multiply(a: _Operand, b: _Operand, out: Tensor, bias: Tensor | None = None) -> None:
    rows, cols, blocks = len(a.values), len(b.values), a.scale.shape[1]
    if not (out.numel() and blocks):
        out.zero_() if bias is None else out.copy_(bias)
        return
    tiles = [TensorDescriptor.from_tensor(one.values, [BLOCK.value] * 2) for one in (a, b)]
    _fp8_product_kernel[
        lambda tile: (ceil_div(rows, tile["BLOCK_M"]) * ceil_div(cols, BLOCK.value),)
    ](
        tiles[0], a.scale, a.scale.stride(1), tiles[1], b.scale, *b.scale.stride(),
        dense(bias), out, rows, cols, blocks, SQUARE=b.block_rows > 1,
    )  # fmt: skip


@launcher("y")
def _fp8_linear_forward(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, y: Tensor
) -> None:
    check_card(x)
    _multiply(_quantized(as_rows(x)), _weight_operand(weight, scale), y, bias)


@launcher("dx", "dweight", "dbias")
def _fp8_linear_backward(
    dy: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None,
    dx: Tensor | None, dweight: Tensor | None, dbias: Tensor | None,
) -> None:  # fmt: skip
    dy = as_rows(dy)
    if dx is not None:
        _multiply(_quantized(dy), _weight_operand(weight.T, None if scale is None else scale.T), dx)
    if dweight is not None:
        _multiply(_quantized(dy.T), _quantized(as_rows(x).T), dweight)
    if dbias is not None:
        dbias.copy_(dy.sum(0, dtype=torch.float32))


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        y = x.new_empty(*x.shape[:-1], weight.shape[0])
        _fp8_linear_forward(x, weight, scale, bias, y)
        ctx.save_for_backward(x, weight, scale, bias)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, scale, bias = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        dx, dweight = gradient_for(x, wanted[0]), gradient_for(weight, wanted[1])
        dbias = gradient_for(bias, wanted[3])
        _fp8_linear_backward(dy, x, weight, scale, dx, dweight, dbias)
        return dx, dweight, None, dbias


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, weight_scale: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` with e4m3 operands, for `x` [..., ins] and `weight` [outs, ins].

    With `weight_scale`, the weight is already quantised, as `fp8_quantize(..., block_rows=128)`
    leaves it, and gets no gradient.
    """
    x, weight, bias = autocast(x, weight, bias)
    check_rows("x", x)
    stored = x.dtype if weight_scale is None else E4M3
    check_tensor("weight", weight, ["outs", x.shape[-1]], dtypes=[stored], beside=x)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], dtypes=[x.dtype], beside=x)
    if weight_scale is not None:
        shape = scale_shape(weight, BLOCK.value)
        check_tensor("weight_scale", weight_scale, shape, dtypes=[torch.float32], beside=x)
        weight, weight_scale = weight.detach(), weight_scale.detach()
    return _Fp8Linear.apply(*distinct(x, weight, weight_scale, bias))
