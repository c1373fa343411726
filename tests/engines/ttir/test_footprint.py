"""Runs of consecutive elements against plain indexing, for random strides and masks."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from emulated import pointer, prepare

from kernelgauge.engines import ttir
from kernelgauge.model.errors import KernelFault

TILE = (4, 2, 8)


@triton.jit
def _window(x_ptr, limits_ptr, out_ptr, shift, sp, si, sj, sk, skew):
    pid = tl.program_id(0)
    i, j = tl.arange(0, 4)[:, None, None], tl.arange(0, 2)[None, :, None]
    k = tl.arange(0, 8)[None, None, :]
    limits = limits_ptr + pid * 4
    live = (i < tl.load(limits)) & (j < tl.load(limits + 1))
    live &= (k + i * skew < tl.load(limits + 2)) & (k >= tl.load(limits + 3))
    x = tl.load(x_ptr + (shift + pid * sp + i * si + j * sj + k * sk), live, other=-k)
    tl.store(out_ptr + pid * 128 + i + j * 4 + k * 8, x)
    tl.store(out_ptr + pid * 128 + 64 + i * 16 + j * 8 + k, x, live)


def test_values_and_bounds_match_plain_indexing():
    kernel, _ = prepare(_window, *[torch.zeros(1, dtype=torch.int32)] * 3, *[2] * 6)
    random, verdicts = np.random.default_rng(0), []
    for _ in range(400):
        programs, skew, shift = random.integers(1, 5), random.integers(2), random.choice([0, 3, 40])
        strides = random.choice([0, 1, 1, 1, -1, 2, 8, 16], 4)
        limits = np.tile([*TILE, 0], (programs, 1)).astype(np.int32)
        drawn = random.integers(0, np.add([*TILE, 2], 1), (random.choice([1, programs]), 4))
        limits[:] = np.where(random.random(4) < 0.4, drawn, limits)
        pid, i, j, k = indices = np.indices((programs, *TILE))
        bound = limits[pid].transpose(4, 0, 1, 2, 3)
        live = (i < bound[0]) & (j < bound[1]) & (k + i * skew < bound[2]) & (k >= bound[3])
        offsets = shift + np.tensordot(strides, indices, 1)
        x = torch.arange(128, dtype=torch.int32).view(4, 32)[:, : random.choice([32, 32, 24])]
        stray = live & ~np.isin(offsets, x.numpy())
        out = torch.zeros(programs, 2, 64, dtype=torch.int32)
        args = [pointer("", tensor) for tensor in (x, torch.from_numpy(limits), out)]
        args += [shift, *strides, skew]
        verdicts.append(stray.any())
        if stray.any():
            with pytest.raises(KernelFault) as caught:
                ttir.launch(kernel, (programs,), args)
            assert caught.value.program[0] == pid[stray].min()
            assert caught.value.offset in offsets[stray & (pid == pid[stray].min())]
            continue
        ttir.launch(kernel, (programs,), args)
        loaded = np.where(live, offsets, -k)
        assert out[:, 0].tolist() == loaded.transpose(0, 3, 2, 1).reshape(-1, 64).tolist()
        assert out[:, 1].tolist() == (loaded * live).reshape(-1, 64).tolist()
    assert 50 < sum(verdicts) < 250
