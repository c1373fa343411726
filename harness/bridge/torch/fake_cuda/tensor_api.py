"""What a tensor's own methods tell users' code, and how they move it between devices."""

from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.bridge.launch_mode import CPU, CUDA, current
from kernelgauge.bridge.memory import storage_of
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.callers import Role, caller_role
from kernelgauge.bridge.torch.fake_cuda.patching import Patch, on_tensors
from kernelgauge.bridge.torch.fake_cuda.placement import (
    apparent_device,
    host_is_apart,
    names_cuda,
    names_host,
    on_gpu,
    on_host,
    ordinal_of,
    settle,
)
from kernelgauge.bridge.torch.fake_cuda.places import ON_GPUS, Place, place_of, put
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.bridge.torch.fake_cuda.streams import host_waits

BLOCKING_UPLOAD = "a blocking copy from the host"


def move(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    """`tensor`, or a copy of it, on that GPU."""
    now, wanted = place_of(tensor), ON_GPUS[ordinal_of(device)]
    if now is wanted:
        return tensor
    # `x.to(y.device)` passes the `CUDA` object itself. Where `x` passes for being there it must not
    # be copied, or a wrapper would write to a copy of its caller's tensor.
    if device is CUDA and now is not Place.SECOND_GPU and on_gpu(tensor):
        return put(tensor, wanted)
    return _copy_to(tensor, wanted)


class _Transfer(torch.autograd.Function):
    """A copy whose gradient goes back to where the original is."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        ctx.place = place_of(tensor)
        return settle(torch.empty_like(tensor), place).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _copy_to(grad, ctx.place), None


def _copy_to(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    if current_runtime() is None or storage_of(tensor) is None:
        return put(tensor.clone(), place)
    return _Transfer.apply(tensor, place)


def _like(tensor: torch.Tensor, converted: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`converted`, on `device` if that is a GPU. It is either `tensor` or a new tensor."""
    if device.type != "cuda":
        return converted
    is_new = converted is not tensor and not host_is_apart()
    return settle(converted, ON_GPUS[ordinal_of(device)]) if is_new else move(converted, device)


@untraced
def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    device = kwargs.get("device", args[0] if args else None)
    blocking = not (kwargs.get("non_blocking") or any(arg is True for arg in args))
    if isinstance(device, torch.Tensor):
        return _like(tensor, tensor.to(*args, **kwargs), apparent_device(device))
    if not names_cuda(device):
        if host_is_apart() and names_host(device, caller_role()):
            return _download(tensor.to(*args, **kwargs), blocking)
        return tensor.to(*args, **kwargs)
    dtypes = [arg for arg in (*args, kwargs.get("dtype")) if isinstance(arg, torch.dtype)]
    home = current().home_of(tensor, dtypes[0] if dtypes else tensor.dtype)
    if "device" in kwargs:
        kwargs["device"] = home
    else:
        args = (home, *args[1:])
    if on_host(tensor) and blocking:
        host_waits(BLOCKING_UPLOAD)
    return _like(
        tensor,
        tensor.to(*args, **kwargs),
        device if device is CUDA else torch.device("cuda", ordinal_of(device)),
    )


@untraced
def _type_as(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return _like(tensor, tensor.type_as(other), apparent_device(other))


@untraced
def _pin(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    return _copy_to(tensor, Place.PINNED) if host_is_apart() else tensor


@untraced
def _item(tensor: torch.Tensor) -> Any:
    value = tensor.item()
    if (runtime := current_runtime()) and not on_host(tensor):
        runtime.host_waits(".item()")
    return value


@untraced
def _cuda(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> torch.Tensor:
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


def _download(tensor: torch.Tensor, blocking: bool = True) -> torch.Tensor:
    if not on_gpu(tensor) or on_host(tensor):
        return tensor
    if current_runtime() is None:
        host_waits(".cpu()")
        return put(tensor.to(CPU, copy=True), Place.HOST)
    copy = _copy_to(tensor, Place.HOST)
    if blocking:
        host_waits(".cpu()")
    return copy


@untraced
def _cpu(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    return _download(tensor).cpu(**kwargs)


def _reading(method: str) -> Callable[..., Any]:
    """Wrap a method that reads a tensor's values without a torch op, to report the host sync."""

    @untraced
    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        mode = current()
        if on_gpu(tensor) and not on_host(tensor):
            host_waits(f".{method}()")
        if not mode.has_values(tensor):
            # This copy is a torch op, so the dry run can supply values for it or refuse it.
            tensor = tensor.to(CPU, copy=True)
        return getattr(tensor, method)(*args, **kwargs)

    return read


@untraced
def _type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda.") if on_gpu(tensor) else tensor.type()
    if isinstance(dtype, torch.dtype) or (isinstance(dtype, str) and ".cuda." not in dtype):
        return tensor.type(dtype, *args, **kwargs)
    dtype = dtype.replace(".cuda.", ".") if isinstance(dtype, str) else dtype
    return _like(tensor, tensor.type(dtype, *args, **kwargs), CUDA)


def tensor_patches() -> list[Patch]:
    queries = {
        "device": property(apparent_device),
        "is_cuda": property(lambda tensor: on_gpu(tensor) or tensor.is_cuda),
        "is_cpu": property(lambda tensor: tensor.is_cpu and not on_gpu(tensor)),
        "is_meta": property(lambda tensor: tensor.is_meta and not on_gpu(tensor)),
        "get_device": untraced(
            lambda tensor: ordinal_of(tensor) if on_gpu(tensor) else tensor.get_device()
        ),
        "cpu": _cpu,
        "tolist": _reading("tolist"),
        "numpy": _reading("numpy"),
        "type": _type,
        "item": _item,
        "is_pinned": untraced(lambda tensor: place_of(tensor) is Place.PINNED),
    }
    moves = {
        "to": _to,
        "cuda": _cuda,
        "pin_memory": _pin,
        "type_as": _type_as,
        "record_stream": untraced(lambda tensor, stream: None),
    }
    return [*on_tensors(queries), *on_tensors(moves, Role.RELAY)]


@untraced
def _data_ptr(tensor: torch.Tensor) -> int:
    return current().address_of(tensor)


def address_watch() -> list[Patch]:
    return on_tensors({"data_ptr": _data_ptr})
