"""Top-k routing, and the permutation that brings each expert's tokens together.

A *pair* is one token's choice of one expert, numbered token * top_k + choice. Sorted by expert, the
pairs of the experts held here become the *rows* of the grouped matrix products.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelgauge.kernels._launch import as_rows, ceil_div, launcher, row_tile
from kernelgauge.kernels._tiles import MINUS_INF, load_float, load_per_row, tile_rows

# A token's logits stay in registers.
MOST_EXPERTS = 4096
PAIRS_PER_PROGRAM = 2048


@triton.jit
def _gates(logits: tl.tensor, chosen: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """The softmax over the chosen experts, or over all."""
    weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    if NORMALIZE:
        weights = tl.where(chosen, weights, 0.0)
    return weights / tl.sum(weights, 1, keep_dims=True)


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _route_kernel(
    logits_ptr: tl.tensor, stride: tl.int64, gates_ptr: tl.tensor, choices_ptr: tl.tensor,
    tokens: tl.int64, experts: tl.int32, top_k: tl.int32,
    NORMALIZE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    live = (token < tokens) & (expert < experts)
    logits = load_float(logits_ptr + token * stride + expert, live, MINUS_INF)
    # NaN ranks highest, as in torch.topk, so that every choice is an expert whatever the logits.
    ranked = tl.where(logits != logits, float("inf"), logits)
    place = tl.full([ROWS, COLS], -1, tl.int32)
    for choice in range(top_k):
        best = tl.max(tl.where(place < 0, ranked, MINUS_INF), 1, keep_dims=True)
        first = tl.min(tl.where((place < 0) & (ranked == best), expert, COLS), 1, keep_dims=True)
        place = tl.where(expert == first, choice, place)
    pair, chosen = token * top_k + place, place >= 0
    tl.store(gates_ptr + pair, _gates(logits, chosen, NORMALIZE), mask=live & chosen)
    tl.store(choices_ptr + pair, expert, mask=live & chosen)


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _route_backward_kernel(
    logits_ptr: tl.tensor, stride: tl.int64, choices_ptr: tl.tensor, dgates_ptr: tl.tensor,
    dlogits_ptr: tl.tensor, tokens: tl.int64, experts: tl.int32, top_k: tl.int32,
    NORMALIZE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tile_rows(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    live = (token < tokens) & (expert < experts)
    chosen, dgates = tl.zeros([ROWS, COLS], tl.int1), tl.zeros([ROWS, COLS], tl.float32)
    for choice in range(top_k):
        here = expert == load_per_row(choices_ptr + choice, top_k, tl.program_id(0), tokens, ROWS)
        dgate = load_per_row(dgates_ptr + choice, top_k, tl.program_id(0), tokens, ROWS)
        chosen, dgates = chosen | here, tl.where(here, dgate, dgates)
    logits = load_float(logits_ptr + token * stride + expert, live, MINUS_INF)
    gates = _gates(logits, chosen, NORMALIZE)
    dlogits = gates * (dgates - tl.sum(gates * dgates, 1, keep_dims=True))
    tl.store(dlogits_ptr + token * experts + expert, dlogits, mask=live)


def _launch(kernel: Any, logits: Tensor, *tensors: Tensor, top_k: int, normalize: bool) -> None:
    logits = as_rows(logits)
    tokens, experts = logits.shape
    tile = row_tile(experts, MOST_EXPERTS, elements=1024)
    if tokens:
        kernel[(ceil_div(tokens, tile["ROWS"]),)](
            logits, logits.stride(0), *tensors, tokens, experts, top_k, normalize, **tile
        )


@launcher("gates", "choices")
def _route_forward(logits: Tensor, gates: Tensor, choices: Tensor, normalize: bool) -> None:
    _launch(_route_kernel, logits, gates, choices, top_k=choices.shape[1], normalize=normalize)


@launcher("dlogits")
def _route_backward(
    logits: Tensor, choices: Tensor, dgates: Tensor, dlogits: Tensor, normalize: bool
) -> None:
    tensors = choices, dgates.contiguous(), dlogits
    _launch(_route_backward_kernel, logits, *tensors, top_k=choices.shape[1], normalize=normalize)


class Route(torch.autograd.Function):
    """From logits [tokens, experts] to the gates and the choices, both [tokens, top_k]."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        gates = logits.new_empty(logits.shape[0], top_k, dtype=torch.float32)
        choices = torch.empty_like(gates, dtype=torch.int32)
        _route_forward(logits, gates, choices, normalize)
        ctx.save_for_backward(logits, choices)
        ctx.normalize = normalize
        return gates, choices

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dgates: Tensor, _: Tensor) -> Any:
        logits, choices = ctx.saved_tensors
        dlogits = logits.new_empty(logits.shape)
        _route_backward(logits, choices, dgates, dlogits, ctx.normalize)
        return dlogits, None, None


@triton.jit
def _matching_pairs(
    choices_ptr: tl.tensor, pairs: tl.tensor, first_expert: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """This program's block of pairs, 1 for those that chose its expert, and its place in order."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    choice = tl.load(choices_ptr + pair, mask=pair < pairs, other=-1)
    matches = (choice == first_expert + tl.program_id(1)).to(tl.int32)
    return pair, matches, tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit(do_not_specialize=["pairs", "first_expert"])
def _count_pairs_kernel(
    choices_ptr: tl.tensor, counts_ptr: tl.tensor, pairs: tl.int32, first_expert: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    _, matches, place = _matching_pairs(choices_ptr, pairs, first_expert, BLOCK)
    tl.store(counts_ptr + place, tl.sum(matches))


@triton.jit(do_not_specialize=["pairs", "first_expert", "top_k"])
def _place_pairs_kernel(
    choices_ptr: tl.tensor, ends_ptr: tl.tensor,
    token_of_row_ptr: tl.tensor, row_of_pair_ptr: tl.tensor, offsets_ptr: tl.tensor,
    pairs: tl.int32, first_expert: tl.int32, top_k: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pair, matches, place = _matching_pairs(choices_ptr, pairs, first_expert, BLOCK)
    row = tl.load(ends_ptr + place - 1, mask=place > 0, other=0) + tl.cumsum(matches) - 1
    tl.store(token_of_row_ptr + row, pair // top_k, mask=matches == 1)
    tl.store(row_of_pair_ptr + pair, row, mask=matches == 1)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(offsets_ptr + tl.program_id(1) + 1, tl.load(ends_ptr + place))


@launcher("token_of_row", "row_of_pair", "offsets")
def _sort_pairs(
    choices: Tensor, token_of_row: Tensor, row_of_pair: Tensor, offsets: Tensor, first_expert: int
) -> None:
    if pairs := choices.numel():
        grid = ceil_div(pairs, PAIRS_PER_PROGRAM), len(offsets) - 1
        counts = choices.new_empty(grid[0] * grid[1])
        _count_pairs_kernel[grid](choices, counts, pairs, first_expert, PAIRS_PER_PROGRAM)
        _place_pairs_kernel[grid](
            choices, counts.cumsum(0, dtype=torch.int32), token_of_row, row_of_pair, offsets,
            pairs, first_expert, choices.shape[1], PAIRS_PER_PROGRAM,
        )  # fmt: skip


def sort_pairs(choices: Tensor, first_expert: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A stable counting sort of the pairs that chose one of `experts` from `first_expert` on.

    Gives each row's token, each pair's row (-1 if its expert is elsewhere), and the offsets between
    which each expert's rows lie. There is room for every pair, since the host does not know how
    many stay here.
    """
    token_of_row = choices.new_zeros(choices.numel())
    row_of_pair = torch.full_like(choices, -1)
    offsets = choices.new_zeros(experts + 1)
    _sort_pairs(choices, token_of_row, row_of_pair, offsets, first_expert)
    return token_of_row, row_of_pair, offsets
