"""A matrix product with the bias and the GELU applied before it leaves the registers."""

from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._checks import check_choice, check_rows, check_tensor
from kernelgauge.kernels._launch import (
    as_rows,
    ceil_div,
    dense,
    distinct,
    gradient_for,
    launcher,
    processors,
    walking_programs,
    walking_tile,
    will_differentiate,
)
from kernelgauge.kernels._matmul import (
    PROJECTION,
    Operand,
    autocast,
    banded_tile,
    column_quarters,
    own_tiles,
    precision,
    product,
    programs_for,
    with_unit_stride,
)
from kernelgauge.kernels._tiles import load_float, tile_rows
from kernelgauge.kernels._tuning import tuned_matmul
from kernelgauge.kernels._weight_gradient import launch_weight_gradient

Activation = Literal["gelu", "gelu_tanh"]
ACTIVATIONS = ("gelu", "gelu_tanh")

HALF_LOG2_E = tl.constexpr(0.7213475204444817)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)
# The tanh form of GELU is z * sigmoid(TANH_LINEAR * z + TANH_CUBIC * z ** 3).
TANH_LINEAR = tl.constexpr(1.5957691216057308)
TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
# Beyond this the slope of GELU is 0 or 1 in float32.
SATURATED = tl.constexpr(20.0)

# Each share of a split weight gradient costs a float32 copy of it, written and read.
MOST_SHARES = 8
EPILOGUE_COLS = 1024


@triton.jit
def _normal_density(z: tl.tensor) -> tl.tensor:
    return NORMAL_PEAK * tl.exp2(-HALF_LOG2_E * z * z)


@triton.jit
def _gelu_gate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """GELU(z) / z."""
    if ACTIVATION == "gelu":
        # The normal distribution's tail, by Abramowitz and Stegun's formula 26.2.17: good to
        # 7.5e-8, like 1 + erf in float32, in far fewer instructions and registers.
        t = 1 / (1 + 0.2316419 * tl.abs(z))
        series = ((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782
        tail = _normal_density(z) * (series * t + 0.319381530) * t
        gate = tl.where(z < 0, tail, 1 - tail)
    else:
        gate = tl.sigmoid(z * (TANH_LINEAR + TANH_CUBIC * z * z))
    return gate


@triton.jit
def _gelu_slope(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # The clamp keeps a z that overflowed when it was saved from giving inf * 0.
    z = tl.clamp(z, -SATURATED, SATURATED, propagate_nan=tl.PropagateNan.ALL)
    gate = _gelu_gate(z, ACTIVATION)
    if ACTIVATION == "gelu":
        gate_slope = _normal_density(z)
    else:
        gate_slope = gate * (1 - gate) * (TANH_LINEAR + 3 * TANH_CUBIC * z * z)
    return gate + z * gate_slope


@tuned_matmul("outs", "ins", "out_step", "ACTIVATION")
@triton.heuristics(PROJECTION)
@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x_ptr: tl.tensor, x_stride: tl.int64, weight_ptr: tl.tensor, out_step: tl.tensor,
    in_step: tl.tensor, bias_ptr: tl.tensor, y_ptr: tl.tensor, z_ptr: tl.tensor,
    rows: tl.int32, outs: tl.int32, ins: tl.int32,
    x_tiles: tl.tensor_descriptor, weight_tiles: tl.tensor_descriptor,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr, EVEN: tl.constexpr,
    TMA: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    height, width = tl.cdiv(rows, BLOCK_M), tl.cdiv(outs, BLOCK_N)
    start, stop, step = own_tiles(height * width, TMA)
    for tile in tl.range(start, stop, step, flatten=TMA):
        down, across = banded_tile(tile, height, width)
        top, left = down * BLOCK_M, across * BLOCK_N
        row, col = top + tl.arange(0, BLOCK_M), left + tl.arange(0, BLOCK_N)
        x = Operand(x_ptr + row * x_stride, row < rows, 1, x_tiles, (0, top, 0), False)
        weight = Operand(
            weight_ptr + col * out_step, col < outs, in_step, weight_tiles, (0, left, 0), TRANSPOSED
        )
        parts = column_quarters(product(x, weight, ins, EVEN, BLOCK_K, PRECISION))
        for PART in tl.static_range(4):
            z = parts[PART]
            feature = left + PART * (BLOCK_N // 4) + tl.arange(0, BLOCK_N // 4)
            if bias_ptr is not None:
                z += load_float(bias_ptr + feature, feature < outs)[None, :]
            at = row[:, None] * outs + feature[None, :]
            live = (row < rows)[:, None] & (feature < outs)[None, :]
            if z_ptr is not None:
                tl.store(z_ptr + at, z, mask=live)
            if ACTIVATION is not None:
                z *= _gelu_gate(z, ACTIVATION)
            tl.store(y_ptr + at, z, mask=live)


@triton.jit(do_not_specialize=["rows"])
def _linear_epilogue_backward_kernel(
    dy_ptr: tl.tensor, dy_stride: tl.int64, z_ptr: tl.tensor, dz_ptr: tl.tensor,
    parts_ptr: tl.tensor, rows: tl.int64, outs: tl.int32,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Take dy back through the GELU, and leave this program's part of the bias gradient."""
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    dbias = tl.zeros([ROWS, COLS], tl.float32)
    for tile in tl.range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1), STAGES):
        row = tile_rows(tile, ROWS)
        live = (row < rows) & (col < outs)
        dz = load_float(dy_ptr + row * dy_stride + col, live)
        if ACTIVATION is not None:
            dz *= _gelu_slope(load_float(z_ptr + row * outs + col, live), ACTIVATION)
            tl.store(dz_ptr + row * outs + col, dz, mask=live)
        dbias += dz
    if parts_ptr is not None:
        part = parts_ptr + tl.program_id(1).to(tl.int64) * outs + col
        tl.store(part, tl.sum(dbias, 0, keep_dims=True), mask=col < outs)


def _project(
    x: Tensor, weight: Tensor, y: Tensor,
    bias: Tensor | None = None, z: Tensor | None = None, activation: str | None = None,
) -> None:  # fmt: skip
    if y.numel():
        rows, (outs, ins) = len(x), weight.shape
        weight = with_unit_stride(weight)

        def grid(config: dict[str, Any]) -> tuple[int]:
            tiles = ceil_div(rows, config["BLOCK_M"]) * ceil_div(outs, config["BLOCK_N"])
            return programs_for(tiles, config, x)

        _linear_kernel[grid](
            x, x.stride(0), weight, *weight.stride(), dense(bias), y, z, rows, outs, ins,
            ACTIVATION=activation, PRECISION=precision(x),
        )  # fmt: skip


@launcher("y", "z")
def _linear_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, z: Tensor | None,
    activation: str | None,
) -> None:  # fmt: skip
    _project(as_rows(x), weight, y, bias, z, activation)


def _epilogue_backward(
    dy: Tensor, z: Tensor | None, dbias: Tensor | None, activation: str | None
) -> Tensor:
    """The gradient before the activation. Fills `dbias` on the way."""
    rows, outs = dy.shape
    if outs == 0 or (activation is None and dbias is None):
        return dy
    tile = walking_tile(outs, EPILOGUE_COLS, dy, z)
    blocks = ceil_div(outs, tile["COLS"])
    programs = walking_programs(dy, tile, blocks)
    dz = None if activation is None else dy.new_empty(rows, outs)
    parts = None if dbias is None else dy.new_empty(programs, outs, dtype=torch.float32)
    if rows:
        _linear_epilogue_backward_kernel[(blocks, programs)](
            dy, dy.stride(0), z, dz, parts, rows, outs, activation, **tile
        )
    if dbias is not None and parts is not None:
        dbias.copy_(parts.sum(0))
    return dy if dz is None else dz


@launcher("dx", "dweight", "dbias")
def _linear_backward(
    dy: Tensor, x: Tensor, weight: Tensor, z: Tensor | None,
    dx: Tensor | None, dweight: Tensor | None, dbias: Tensor | None, activation: str | None,
) -> None:  # fmt: skip
    dz = _epilogue_backward(as_rows(dy), z, dbias, activation)
    if dx is not None:
        _project(dz, weight.T, dx)
    if dweight is not None and dweight.numel():
        # A small weight has fewer tiles than there are processors: share the tokens out as well.
        outs, ins = weight.shape
        shares = min(processors(x) // (ceil_div(outs, 128) * ceil_div(ins, 256)), MOST_SHARES)
        if shares > 1:
            parts = dweight.new_empty(shares, outs, ins, dtype=torch.float32)
            launch_weight_gradient(dz, as_rows(x), None, parts)
            dweight.copy_(parts.sum(0))
        else:
            launch_weight_gradient(dz, as_rows(x), None, dweight[None])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None,
        training: bool,
    ) -> Tensor:  # fmt: skip
        y = x.new_empty(*x.shape[:-1], weight.shape[0])
        z = torch.empty_like(y) if activation is not None and training else None
        _linear_forward(x, weight, bias, y, z, activation)
        ctx.save_for_backward(x, weight, bias, z)
        ctx.activation = activation
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias, z = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        dx, dweight = gradient_for(x, wanted[0]), gradient_for(weight, wanted[1])
        dbias = gradient_for(bias, wanted[2])
        _linear_backward(dy, x, weight, z, dx, dweight, dbias, ctx.activation)
        return dx, dweight, dbias, None, None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: Activation | None = None
) -> Tensor:
    """`activation(x @ weight.T + bias)`, for `x` [..., ins] and `weight` [outs, ins]."""
    x, weight, bias = autocast(x, weight, bias)
    check_rows("x", x)
    check_tensor("weight", weight, ["outs", x.shape[-1]], dtypes=[x.dtype], beside=x)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], dtypes=[x.dtype], beside=x)
    check_choice("activation", activation, (None, *ACTIVATIONS))
    return _Linear.apply(
        *distinct(x, weight, bias), activation, will_differentiate(x, weight, bias)
    )
