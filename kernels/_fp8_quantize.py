"""Rounding to e4m3, with a float32 scale for each 1 x 128 or 128 x 128 values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgauge.kernels._checks import check_choice, check_tensor
from kernelgauge.kernels._descriptors import from_hopper_on
from kernelgauge.kernels._launch import as_rows, ceil_div, launcher
from kernelgauge.kernels._tiles import load_float

E4M3 = torch.float8_e4m3fn
BLOCK = tl.constexpr(128)
LARGEST = tl.constexpr(448.0)
# A block whose peak is lower, as one of zeros, is scaled as if it had this one. Its scale and the
# inverse are then normal float32 numbers.
LEAST_PEAK = tl.constexpr(2.0**-100)


@triton.jit(do_not_specialize=["rows", "scale_stride"])
def _fp8_quantize_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, rows: tl.int64, cols: tl.int64,
    q_ptr: tl.tensor, q_width: tl.int64, scale_ptr: tl.tensor, scale_stride: tl.int64,
    TRANSPOSE: tl.constexpr, SQUARE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise a tile of x, or of its transpose. In q it is one block wide."""
    tile, tiles_across = tl.program_id(0).to(tl.int64), tl.cdiv(cols, COLS)
    down, across = tile // tiles_across, tile % tiles_across
    row, col = down * ROWS + tl.arange(0, ROWS), across * COLS + tl.arange(0, COLS)
    live = (row < rows)[:, None] & (col < cols)[None, :]
    x = load_float(x_ptr + row[:, None] * x_stride + col[None, :], live)
    if TRANSPOSE:
        x, down, across, row, col, rows = x.T, across, down, col, row, cols

    peak = tl.maximum(tl.max(tl.abs(x), 1), LEAST_PEAK)
    scale_ptr += across * scale_stride
    if SQUARE:
        peak = tl.max(peak, 0)
        tl.store(scale_ptr + down, peak * (1 / LARGEST))
    else:
        tl.store(scale_ptr + row, peak * (1 / LARGEST), mask=row < rows)
        peak = peak[:, None]
    # The division is correctly rounded, so that the same formula in torch gives the same bits.
    q = (x * tl.div_rn(LARGEST, peak)).to(tl.float8e4nv)
    live = (row < rows)[:, None] & (col < q_width)[None, :]
    tl.store(q_ptr + row[:, None] * q_width + col[None, :], q, mask=live)


def check_card(tensor: Tensor) -> None:
    if not from_hopper_on(tensor):
        card = torch.cuda.get_device_name(tensor.get_device())
        raise ValueError(f"x must be on an NVIDIA GPU from Hopper on for fp8, not on a {card}")


def scale_shape(matrix: Tensor, block_rows: int) -> tuple[int, int]:
    return ceil_div(matrix.shape[0], block_rows), ceil_div(matrix.shape[1], BLOCK.value)


def quantize_into(x: Tensor, q: Tensor, block_rows: int) -> Tensor:
    """Fill the contiguous `q`, with zeros where it is wider than `x`, and return the scales.

    Those are stored by columns, since a product reads one block's scales of many rows at a time.
    """
    scale = x.new_empty(scale_shape(x, block_rows)[::-1], dtype=torch.float32).T
    if not x.numel():
        return scale
    transpose, square = x.stride(0) == 1 and x.stride(1) != 1, block_rows > 1
    x = x.T if transpose else as_rows(x)
    height = block_rows if square else 64
    down, across = (BLOCK.value, height) if transpose else (height, BLOCK.value)
    _fp8_quantize_kernel[(ceil_div(x.shape[0], down) * ceil_div(x.shape[1], across),)](
        x, x.stride(0), *x.shape, q, q.shape[1], scale, scale.stride(1),
        TRANSPOSE=transpose, SQUARE=square, ROWS=down, COLS=across, num_warps=height // 16,
    )  # fmt: skip
    return scale


@launcher("q", "scale")
def _fp8_quantize(x: Tensor, q: Tensor, scale: Tensor, block_rows: int) -> None:
    check_card(x)
    scale.copy_(quantize_into(x, q, block_rows))


def fp8_quantize(x: Tensor, *, block_rows: int = 1) -> tuple[Tensor, Tensor]:
    """The matrix `x` in e4m3, and the float32 scale of each `block_rows` x 128 of it.

    `block_rows` is 1 for activations and 128 for weights. A value times its scale is close to `x`.
    """
    check_tensor("x", x, ["rows", "cols"])
    check_choice("block_rows", block_rows, (1, BLOCK.value))
    q = x.new_empty(x.shape, dtype=E4M3)
    scale = x.new_empty(scale_shape(x, block_rows), dtype=torch.float32)
    _fp8_quantize(x.detach(), q, scale, block_rows)
    return q, scale
