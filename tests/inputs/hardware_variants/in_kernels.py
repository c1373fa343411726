"""Further faults inside a kernel. `FAULTY` puts each one in."""

import torch
import triton
import triton.language as tl
from pairs import declare_twins

import kernelgauge as kg

WIDTH = 512
ROWS = {"rows": kg.size(1, 6)}


def rows_of(make, rows):
    return {"x": make.tensor(rows, WIDTH, contiguous=True)}


def by_rows(kernel, width=WIDTH, dtype=None):
    def call(x, faulty):
        out = x.new_empty(len(x), width, dtype=dtype)
        kernel[(len(x),)](x, out, WIDTH=WIDTH, FAULTY=faulty)
        return out

    return call


@triton.jit
def _reverse_in_place(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    col = tl.arange(0, WIDTH)
    row = out_ptr + tl.program_id(0) * WIDTH
    tl.store(row + col, tl.load(x_ptr + tl.program_id(0) * WIDTH + col))
    tl.debug_barrier()
    low = tl.arange(0, WIDTH // 2)
    first, last = tl.load(row + low), tl.load(row + WIDTH - 1 - low)
    tl.store(row + low, last)
    tl.store(row + WIDTH - 1 - low, first)
    if not FAULTY:
        tl.debug_barrier()
    tl.store(row + col, -tl.load(row + col))  # guilty: race


declare_twins("read_after_write", by_rows(_reverse_in_place), lambda x: -x.flip(1), rows_of, ROWS)


@triton.jit
def _shift_repeatedly(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    col = tl.arange(0, WIDTH)
    row = out_ptr + tl.program_id(0) * WIDTH
    value = tl.load(x_ptr + tl.program_id(0) * WIDTH + col)
    for _ in range(tl.num_programs(1) + 2):
        tl.store(row + col, value)  # guilty: race
        tl.debug_barrier()
        value = tl.load(row + (col + 200) % WIDTH)
        if not FAULTY:
            tl.debug_barrier()
    tl.debug_barrier()
    tl.store(row + col, value)


declare_twins(
    "across_loop_trips", by_rows(_shift_repeatedly), lambda x: x.roll(-600, 1), rows_of, ROWS
)


@triton.jit
def _swap_pairs(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    col = tl.arange(0, WIDTH)
    source = tl.max_contiguous(col ^ 2, 8 if FAULTY else 2)  # guilty: false_hint
    start = tl.program_id(0) * WIDTH
    tl.store(out_ptr + start + col, tl.load(x_ptr + start + source))


@triton.jit
def _keep_prefix(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    col = tl.arange(0, WIDTH)
    live = col < 100 + 4 * tl.program_id(0)
    live = tl.max_constancy(live, 16 if FAULTY else 4)  # guilty: false_hint
    start = tl.program_id(0) * WIDTH
    tl.store(out_ptr + start + col, tl.load(x_ptr + start + col, mask=live, other=0.0))


def prefixes(x):
    return x * (torch.arange(WIDTH) < 100 + 4 * torch.arange(len(x))[:, None])


@triton.jit
def _skip_ahead(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, WIDTH // 2)
    start = x_ptr + (row * WIDTH + row)
    if FAULTY:
        start = tl.multiple_of(start, 16)  # guilty: false_hint
    tl.store(out_ptr + row * (WIDTH // 2) + col, tl.load(start + col))


def skipped_ahead(x):
    return torch.stack([row[at : at + WIDTH // 2] for at, row in enumerate(x)])


@triton.jit
def _copy(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    rows = tl.num_programs(0)
    tl.assume(rows % 2 == 0 if FAULTY else rows > 0)  # guilty: false_hint
    index = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out_ptr + index, tl.load(x_ptr + index))


declare_twins(
    "contiguous_hint", by_rows(_swap_pairs), lambda x: x[:, torch.arange(WIDTH) ^ 2], rows_of, ROWS
)
declare_twins("constant_mask_hint", by_rows(_keep_prefix), prefixes, rows_of, ROWS)
declare_twins("pointer_hint", by_rows(_skip_ahead, WIDTH // 2), skipped_ahead, rows_of, ROWS)
declare_twins("even_grid_assumed", by_rows(_copy), lambda x: x.clone(), rows_of, ROWS)


@triton.jit
def _left_on_a_tie(a, a_at, b, b_at):
    return tl.maximum(a, b), tl.where(a >= b, a_at, b_at)


@triton.jit
def _first_on_a_tie(a, a_at, b, b_at):
    return tl.maximum(a, b), tl.where((a > b) | ((a == b) & (a_at < b_at)), a_at, b_at)


@triton.jit
def _argmax(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):
    col = tl.arange(0, WIDTH)
    x = tl.load(x_ptr + tl.program_id(0) * WIDTH + col)
    if FAULTY:
        _, at = tl.reduce((x, col), 0, _left_on_a_tie)  # guilty: reduce_order
    else:
        _, at = tl.reduce((x, col), 0, _first_on_a_tie)
    tl.store(out_ptr + tl.program_id(0), at)


declare_twins(
    "argmax_by_order", by_rows(_argmax, 1, torch.int64), lambda x: x.argmax(1, True), rows_of, ROWS
)


@triton.jit
def _window(x_ptr, out_ptr, rows, cols, stride, start):
    x = tl.make_tensor_descriptor(x_ptr, [rows, cols], [stride, 1], [8, 16])  # guilty: misaligned
    tile = x.load([0, start])  # guilty: misaligned
    tl.store(out_ptr + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16), tile)


def window(x, start, faulty):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=x.device))
    if not faulty:
        x, start = x[:, start : start + 16].clone(memory_format=torch.contiguous_format), 0
    out = x.new_empty(8, 16)
    _window[(1,)](x, out, *x.shape, x.stride(0), start)
    return out


for name, params in {
    "descriptor_stride": {"cols": kg.size(16, 80), "start": [0]},
    "descriptor_offset": {"cols": [64], "start": kg.size(0, 48)},
}.items():
    declare_twins(
        name,
        window,
        lambda x, start: x[:, start : start + 16].clone(),
        lambda make, cols, start: {"x": make.tensor(8, cols, contiguous=True), "start": start},
        params,
    )


@triton.jit
def _product(a_ptr, b_ptr, out_ptr, depth, DEPTH: tl.constexpr):
    side, k = tl.arange(0, 128), tl.arange(0, DEPTH)
    total = tl.zeros([128, 128], tl.float32)
    for first in range(0, depth, DEPTH):
        a = tl.load(a_ptr + side[:, None] * depth + first + k[None, :])
        total += tl.dot(a, tl.load(b_ptr + side[None, :] * depth + first + k[:, None]))
    tl.store(out_ptr + side[:, None] * 128 + side[None, :], total)


def product(a, b, faulty):
    out = a.new_empty(128, 128, dtype=torch.float32)
    _product[(1,)](a, b, out, a.shape[1], 128, num_stages=4 if faulty else 2)  # guilty: compile
    return out


declare_twins(
    "stages_overflow_a_small_card",
    product,
    lambda a, b: a.float() @ b.float().T,
    lambda make, depth: {name: make.tensor(128, depth, contiguous=True) for name in "ab"},
    {"depth": [128, 384]},
    dtypes=["float16"],
    gpus=["rtx4090"],
)


@triton.jit  # guilty: compile
def _double(x_ptr, out_ptr, WIDTH: tl.constexpr, FAULTY: tl.constexpr):  # guilty: compile
    index = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    x = tl.load(x_ptr + index)
    if FAULTY:  # Ampere has no such instruction for bfloat16
        doubled = tl.inline_asm_elementwise(
            "add.rn.bf16 $0, $1, $1;", "=h,h", [x], tl.bfloat16, True, 1
        )
    else:
        doubled = x + x
    tl.store(out_ptr + index, doubled)


declare_twins(
    "instruction_of_a_later_card",
    by_rows(_double),
    lambda x: x + x,
    rows_of,
    ROWS,
    dtypes=["bfloat16"],
    gpus=["a100"],
)


@triton.jit
def _first_of_each_block(cache_ptr, table_ptr, out_ptr, width, FAULTY: tl.constexpr):
    entry = tl.program_id(0) * width + tl.program_id(1)
    block, col = tl.load(table_ptr + entry), tl.arange(0, 16)
    start = (block if FAULTY else block.to(tl.int64)) * (4 * 16)  # guilty: overflow
    tl.store(out_ptr + entry * 16 + col, tl.load(cache_ptr + start + col, block >= 0, 0.0))


@triton.jit
def _gather_blocks(cache_ptr, table_ptr, out_ptr, FAULTY: tl.constexpr):
    block, col = tl.load(table_ptr + tl.program_id(0)), tl.arange(0, 16)
    live = block >= 0 if not FAULTY else block == block
    rows = tl.load(cache_ptr + block * 64 + col, live, 0.0)  # guilty: out_of_bounds
    tl.store(out_ptr + tl.program_id(0) * 16 + col, rows)


def first_rows(cache, table, faulty):
    out = cache.new_empty(*table.shape, 16)
    _first_of_each_block[table.shape](cache, table, out, table.shape[1], faulty)
    return out


def gather_blocks(cache, table, faulty):
    out = cache.new_empty(*table.shape, 16)
    _gather_blocks[(table.numel(),)](cache, table, out, faulty)
    return out


def paged(make, sequences, spare):
    lengths = make.integers(sequences, low=1, high=13)
    table = make.block_table(lengths, 4, 3 * sequences + spare, width=3)
    return {"cache": make.tensor(3 * sequences + spare, 4, 16, contiguous=True), "table": table}


def looked_up(cache, table):
    return torch.where(table[..., None] >= 0, cache[table.long(), 0], 0)


PAGES = {"sequences": kg.size(1, 5), "spare": kg.size(0, 9)}
declare_twins(
    "block_offset_wraps",
    first_rows,
    looked_up,
    paged,
    PAGES,
    workloads=[{"sequences": 64, "spare": 40_000_000}],
)
declare_twins("block_padding_read", gather_blocks, looked_up, paged, PAGES)
