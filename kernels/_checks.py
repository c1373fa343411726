"""Argument checks. Each raises a ValueError that names the argument."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str] | None = None,
    *,
    dtypes: Collection[torch.dtype] = FLOATS,
    beside: Tensor | None = None,
) -> None:
    """Require one of `dtypes`, the GPU of `beside`, and `shape`, where a name is any size."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join([str(dtype) for dtype in dtypes])
        raise ValueError(f"{name} must be {allowed}, not {tensor.dtype}")
    # torch.compile traces stand-in tensors, which the emulator does not pass off as CUDA ones.
    if not (tensor.is_cuda or torch.compiler.is_compiling()):
        raise ValueError(
            f"{name} must be on a GPU, not on {tensor.device}; "
            "to run on the CPU, call this inside `with kernelgauge.emulate():`"
        )
    if beside is not None and tensor.get_device() != beside.get_device():
        raise ValueError(
            f"{name} must be on {beside.device} like the other arguments, not on {tensor.device}"
        )
    if shape is not None and not _fits(tensor.shape, shape):
        wanted = ", ".join([str(size) for size in shape])
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")


def _fits(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    if len(actual) != len(wanted):
        return False
    for size, want in zip(actual, wanted, strict=True):
        if not isinstance(want, str) and size != want:
            return False
    return True


def check_rows(name: str, tensor: Tensor) -> None:
    """Require a float tensor with a last dimension to work along."""
    check_tensor(name, tensor)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")


def check_not_negative(name: str, value: float) -> None:
    if not value >= 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
