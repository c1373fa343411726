"""The autotune configs of the matrix kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from kernelgauge.kernels._descriptors import from_hopper_on

Shape = Sequence[int]  # BLOCK_M, BLOCK_N, perhaps BLOCK_K, then warps and stages


def _config(shape: Shape, tma: bool = False) -> triton.Config:
    *blocks, warps, stages = shape
    sizes = dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), blocks, strict=False))
    return triton.Config({**sizes, "TMA": tma}, num_warps=warps, num_stages=stages)


def tuned(
    tma: Shape, halves: Sequence[Shape], floats: Shape, key: list[str]
) -> Callable[[Any], Any]:
    """Autotune by the dtype and the card of the kernel's first argument.

    16-bit operands try `halves`, the last of which fits 64 KB of shared memory, and from Hopper on
    also `tma`, which loads through descriptors. No token count belongs in `key`.
    """

    def suitable(configs: list[Any], arguments: dict[str, Any], **_: Any) -> list[Any]:
        first = next(iter(arguments.values()))
        if first.dtype == torch.float32:
            return configs[-1:]
        return configs[:-1] if from_hopper_on(first) else configs[1:-1]

    configs = [_config(tma, tma=True), *map(_config, halves), _config(floats)]
    return triton.autotune(configs, key, prune_configs_by={"early_config_prune": suitable})


def tuned_matmul(*key: str) -> Callable[[Any], Any]:
    # Two warp groups of 64 x 256 are the widest wgmma there is. The smaller tiles leave room for
    # two programs a processor, which hides a long epilogue, and cut the waste on small matrices.
    halves = [(128, 256, 64, 8, 3), (128, 128, 64, 8, 3), (64, 128, 32, 4, 3)]
    return tuned((128, 256, 64, 8, 4), halves, (64, 64, 32, 4, 2), [*key, "PRECISION"])
