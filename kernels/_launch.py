"""What every launcher shares: the device, layouts, and a place in `torch.compile` graphs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Launcher = Callable[..., None]

# A 64-lane AMD wavefront reaches the limit of 1,024 threads a program at 16 warps.
MAX_WARPS = 16
# Two such programs on each processor keep enough bytes in flight to hide the memory's latency.
TILE_ELEMENTS = 4096
# Shared memory for the tiles that a loop loads ahead. Every card has this much to spare.
PREFETCH_BYTES = 48 * 1024
MOST_STAGES = 6


def launcher(*writes: str) -> Callable[[Launcher], Launcher]:
    """Mark a function that launches kernels to fill the arguments named in `writes`.

    Its first argument is a tensor, or a list of them, on the device to launch on. To
    `torch.compile` it is one opaque operator, so the choices that it makes from sizes and strides
    add no guards. Eager calls skip the dispatcher, which costs more than a launch.
    """

    def register(launch: Launcher) -> Launcher:
        @functools.wraps(launch)
        def on_device(*args: Any) -> None:
            first = args[0] if isinstance(args[0], Tensor) else args[0][0]
            with torch.cuda.device(first.get_device()):
                launch(*args)

        name = f"kernelgauge::{launch.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, on_device, mutates_args=writes)

        def call(*args: Any) -> None:
            if torch.compiler.is_compiling():
                operator(*args)
            else:
                on_device(*args)

        return call

    return register


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix whose rows are dense: a view if there is one, or else a copy."""
    if tensor.dim() != 2:
        tensor = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


def optional_rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """The pointer and row stride arguments for a tensor that may be absent."""
    if tensor is None:
        return None, 0
    tensor = as_rows(tensor)
    return tensor, tensor.stride(0)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def gradient_for(tensor: Tensor | None, needed: bool) -> Tensor | None:
    return tensor.new_empty(tensor.shape) if tensor is not None and needed else None


def distinct(*inputs: Any) -> list[Any]:
    """Arguments for an autograd function, which `torch.compile` cannot give one tensor twice."""
    found: list[Any] = []
    for tensor in inputs:
        repeated = tensor is not None and any(tensor is earlier for earlier in found)
        found.append(tensor.view_as(tensor) if repeated else tensor)
    return found


def will_differentiate(*inputs: Tensor | None) -> bool:
    """Whether a backward pass can follow. Inside `forward`, grad mode is always off."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def processors(tensor: Tensor) -> int:
    return torch.cuda.get_device_properties(tensor.get_device()).multi_processor_count


# Triton's own `cdiv` and `next_power_of_2` cost microseconds each when called from the host.
def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(count: int) -> int:
    """The least power of two that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()


def row_tile(cols: int, widest: int, elements: int = TILE_ELEMENTS) -> dict[str, int]:
    """Launch options for a memory-bound kernel over ROWS x COLS tiles, at most `widest` across.

    Narrow rows share a program, so that each has `elements` in flight. A thread takes 16 of them,
    two 128-bit accesses of 16-bit values, until the warps run out.
    """
    across = min(max(power_of_two(cols), 128), widest)
    down = max(elements // across, 1)
    return {"ROWS": down, "COLS": across, "num_warps": min(down * across // 512, MAX_WARPS)}


def walking_tile(cols: int, widest: int, *read: Tensor | None) -> dict[str, int]:
    """`row_tile` for a program that has a processor to itself, and loops over tiles of `read`.

    No other program hides its waits, so it loads STAGES - 1 tiles ahead.
    """
    tile = row_tile(cols, widest)
    size = tile["ROWS"] * tile["COLS"] * sum(one.itemsize for one in read if one is not None)
    warps = MAX_WARPS if tile["COLS"] > 1024 else MAX_WARPS // 2  # fewer to share a short row
    return tile | {"num_warps": warps, "STAGES": min(1 + PREFETCH_BYTES // size, MOST_STAGES)}


def walking_programs(matrix: Tensor, tile: dict[str, int], blocks: int) -> int:
    """How many programs share the row tiles of each of `blocks` column blocks.

    One for each processor. More might have to wait for registers, and would add partial sums.
    """
    return min(ceil_div(len(matrix), tile["ROWS"]), max(processors(matrix) // blocks, 1))
