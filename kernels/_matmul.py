"""What the matrix kernels share: operands, tile order and the main loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgauge.kernels._checks import FLOATS
from kernelgauge.kernels._descriptors import descriptor
from kernelgauge.kernels._launch import processors

# Row tiles that run side by side, so that they find each other's columns in the L2 cache.
BAND = tl.constexpr(8)


class Operand(NamedTuple):
    """One side of a tile's product: rows of terms, and the two ways to read them."""

    starts: tl.tensor  # a pointer to each row's first term
    live: tl.tensor  # which rows exist
    step: tl.tensor  # from a term to the next
    tiles: tl.tensor_descriptor | None  # over a stack of matrices
    corner: tuple[Any, Any, Any]  # the first matrix, row and term, for `tiles`
    transposed: bool  # whether `tiles` has the terms down and the rows across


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


def tiles_of(
    tensor: Tensor, down: int, across: int, wanted: bool, depth: int = 1
) -> TensorDescriptor | None:
    """A descriptor for `Operand.tiles`, whose tiles lie in `depth` neighbouring matrices."""
    if not wanted:
        return None
    return descriptor(tensor if tensor.dim() == 3 else tensor[None], (depth, down, across))


def weight_tiles(arguments: dict[str, Any]) -> TensorDescriptor | None:
    weight, block = arguments["weight_ptr"], (arguments["BLOCK_N"], arguments["BLOCK_K"])
    if arguments["TRANSPOSED"]:
        weight, block = weight.mT, block[::-1]
    return tiles_of(weight, *block, arguments["TMA"])


# The heuristics of a kernel that computes x @ weight.T.
PROJECTION: dict[str, Callable[[dict[str, Any]], Any]] = {
    "TRANSPOSED": lambda a: a["TMA"] and a["in_step"] != 1,
    "EVEN": lambda a: a["ins"] % a["BLOCK_K"] == 0,
    "x_tiles": lambda a: tiles_of(a["x_ptr"], a["BLOCK_M"], a["BLOCK_K"], a["TMA"]),
    "weight_tiles": weight_tiles,
}


def programs_for(tiles: int, config: dict[str, Any], beside: Tensor) -> tuple[int]:
    """With TMA a program stays on its processor, and takes one tile after another."""
    return (min(tiles, processors(beside)) if config["TMA"] else tiles,)


@triton.jit
def own_tiles(tiles: tl.tensor, TMA: tl.constexpr) -> tl.tuple:
    """The range of this program's tiles, in a grid from `programs_for`."""
    first = tl.program_id(0)
    if TMA:
        return first, tiles, tl.num_programs(0)
    else:
        return first, first + 1, 1


@triton.jit
def banded_tile(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """The place of a tile among `down` x `across`, walked band by band."""
    band, within = tile // (BAND * across), tile % (BAND * across)
    height = tl.minimum(down - band * BAND, BAND)
    return (band * BAND + within % height).to(tl.int64), (within // height).to(tl.int64)


@triton.jit
def pointed_terms(
    side: Operand, first: tl.tensor, length: tl.tensor, EVEN: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    k, step = tl.arange(0, BLOCK_K)[None, :], tl.cast(side.step, tl.int64)
    live = side.live[:, None]
    if not EVEN:
        live = live & (k < length - first)
    return tl.load(side.starts[:, None] + k * step + first * step, mask=live, other=0.0)


@triton.jit
def _terms(
    side: Operand, first: tl.tensor, length: tl.tensor, EVEN: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """BLOCK_K terms of each row from `first` on, with zeros where there are none."""
    if side.tiles is None:
        terms = pointed_terms(side, first, length, EVEN, BLOCK_K)
    else:
        matrix, row = tl.cast(side.corner[0], tl.int32), tl.cast(side.corner[1], tl.int32)
        term = tl.cast(side.corner[2] + first, tl.int32)
        if side.transposed:
            terms = side.tiles.load([matrix, term, row]).reshape(BLOCK_K, side.live.shape[0]).T
        else:
            terms = side.tiles.load([matrix, row, term]).reshape(side.live.shape[0], BLOCK_K)
    return terms


@triton.jit
def product(
    a: Operand, b: Operand, length: tl.tensor,
    EVEN: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """a @ b.T in float32. EVEN says that BLOCK_K divides the `length` of the rows."""
    total = tl.zeros([a.live.shape[0], b.live.shape[0]], tl.float32)
    for first in range(0, length, BLOCK_K):
        left = _terms(a, first, length, EVEN, BLOCK_K)
        right = _terms(b, first, length, EVEN, BLOCK_K)
        total = tl.dot(left, right.T, total, input_precision=PRECISION)
    return total


@triton.jit
def column_halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), 0, 2, 1))


@triton.jit
def column_quarters(tile: tl.tensor) -> tl.tuple:
    """A tile in four parts, left to right. An epilogue on all of it at once would spill."""
    left, right = column_halves(tile)
    first, second = column_halves(left)
    third, fourth = column_halves(right)
    return first, second, third, fourth
