"""The emulator's tensor cores against outputs that were recorded on real ones.

FOLDER holds files named GPU-INPUT-ACCUMULATOR.npz, with `d = sum(a * b) + c` as float32. They were
measured by Faizan Khattak and Mantas Mikaitis (north-numerical-computing/MATLAB-tensor-core).
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl

import kernelgauge as kg

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
TILE, DEPTH = 16, 32


@triton.jit
def diagonals(a_ptr, b_ptr, c_ptr, d_ptr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """Each recorded output is one element of a tile's diagonal."""
    rows, depth = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, DEPTH)
    a = tl.load(a_ptr + rows[:, None] * DEPTH + depth[None, :])
    b = tl.load(b_ptr + rows[None, :] * DEPTH + depth[:, None])
    c = tl.broadcast_to(tl.load(c_ptr + rows)[:, None], (TILE, TILE))
    d = tl.dot(a, b, c, out_dtype=c.dtype)
    tl.store(d_ptr + rows[:, None] + 0 * rows[None, :], d, rows[:, None] == rows[None, :])


def matches(file: Path) -> tuple[int, int]:
    gpu, operand, accumulator = file.stem.split("-")
    a, b, c, d = (torch.from_numpy(np.load(file)[name]) for name in "abcd")
    count, pad = len(d), torch.nn.functional.pad
    a, b = (pad(x, (0, DEPTH - x.shape[1], 0, -count % TILE)).to(DTYPES[operand]) for x in (a, b))
    c = pad(c, (0, -count % TILE)).to(DTYPES[accumulator])
    ours = torch.empty_like(c)
    with kg.emulate(gpu=gpu, exact_dot=True):
        diagonals[(len(c) // TILE,)](a, b, c, ours, TILE, DEPTH)
    return int((ours[:count].float().view(torch.int32) == d.view(torch.int32)).sum()), count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.glob("*-*-*.npz"))
    if not files:
        parser.error("the folder has no file named GPU-INPUT-ACCUMULATOR.npz")
    right = total = 0
    for file in files:
        same, count = matches(file)
        right, total = right + same, total + count
        print(f"{file.stem:<16} {same:,} of {count:,}")
    print(f"{right:,} of {total:,} outputs are the same, bit for bit")
    return int(right < total)


if __name__ == "__main__":
    sys.exit(main())
