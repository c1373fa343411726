"""Where tensors appear to be, and where they really go when they are sent to "cuda"."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch.utils._device import DeviceContext

from kernelgauge.bridge.fake_cuda.callers import Role
from kernelgauge.bridge.fake_cuda.patching import Patch, on_tensors
from kernelgauge.bridge.launch_mode import CPU, CUDA, STACK, cuda_is_faked, current
from kernelgauge.bridge.memory import storage_of
from kernelgauge.dispatch.tracing import untraced

_UNWRITTEN_FACTORIES = ("empty", "empty_like", "empty_strided", "empty_permuted")
_FACTORIES = (
    *("zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "eye"),
    *("rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "randint_like"),
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "from_numpy"),
    *("arange", "range", "linspace", "logspace", "tril_indices", "triu_indices"),
    *("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"),
    *("sparse_coo_tensor", "sparse_compressed_tensor", "sparse_csr_tensor", "sparse_csc_tensor"),
    *("sparse_bsr_tensor", "sparse_bsc_tensor"),
)
_UNWRITTEN_METHODS = ("new_empty", "new_empty_strided")
_METHODS = ("new_zeros", "new_ones", "new_full", "new_tensor")
_UPLOADS = (torch.tensor, torch.as_tensor, torch.asarray)
_BLOCKING_UPLOAD = "a blocking copy from the host"

# The results of `.cpu()`. Every other CPU tensor reports that it is on the GPU.
_downloaded: WeakSet[torch.UntypedStorage] = WeakSet()
# Tensors made with no device. They also report that they are on the GPU, but `.cuda()` copies them,
# as it would on a real machine.
_unplaced: WeakSet[torch.UntypedStorage] = WeakSet()


def names_cuda(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return isinstance(device, int) and not isinstance(device, bool)


def real_device(device: Any) -> Any:
    """The device that really holds "cuda" tensors. Any other device is returned unchanged."""
    if not (cuda_is_faked() and names_cuda(device)):
        return device
    check_ordinal(device)
    return current().device


def check_ordinal(device: Any) -> None:
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError(f"invalid device ordinal {index}: the emulated machine has one GPU")


def _among(tensor: torch.Tensor, storages: WeakSet[torch.UntypedStorage]) -> bool:
    return bool(storages) and (storage := storage_of(tensor)) is not None and storage in storages


def on_host(tensor: torch.Tensor) -> bool:
    return _among(tensor, _downloaded) or _among(tensor, _unplaced)


def _on_gpu(tensor: torch.Tensor) -> bool:
    device = tensor.device
    return (device == CPU or device == current().device) and not _among(tensor, _downloaded)


def _any_on_gpu(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, torch.Tensor) and not on_host(value) for value in values)


def _defaults_to_gpu() -> bool:
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, DeviceContext):
            return mode.device == current().device
    return any(mode.defaults_to_gpu for mode in STACK)


def set_default_device(device: Any) -> None:
    """Record a default of "cuda" on the launch mode, so that it ends with that mode.

    Torch is not told of it, since the tensors go to the CPU anyway.
    """
    current().defaults_to_gpu = names_cuda(device)
    torch.set_default_device(None if names_cuda(device) else device)


def get_default_device() -> torch.device:
    return CUDA if _defaults_to_gpu() else torch.get_default_device()


def _factory(real: Callable[..., Any], writes: bool, derives: bool) -> Callable[..., Any]:
    """Wrap one of torch's tensor factories, so that it allocates through the launch mode.

    `writes` says that it initialises its result. `derives` says that, with no `device`, the result
    goes on the device of the first argument.
    """

    @functools.wraps(real)
    @untraced
    def factory(*args: Any, **kwargs: Any) -> Any:
        if not STACK:
            return real(*args, **kwargs)
        mode, device = STACK[-1], kwargs.get("device")
        if mode.fakes_cuda:
            if device is not None:
                kwargs["device"] = real_device(device)
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            if real in _UPLOADS and names_cuda(device) and not _any_on_gpu(args[:1]):
                mode.waits(_BLOCKING_UPLOAD)
        tensor = mode.allocate(real, args, kwargs)
        if "out" in kwargs or not isinstance(tensor, torch.Tensor):  # such as an FX proxy
            return tensor
        if not writes:
            mode.left_unwritten(tensor)
        if mode.fakes_cuda and not derives and device in (None, "cpu"):
            if device == "cpu" or not _defaults_to_gpu():
                if (storage := storage_of(tensor)) is not None:
                    _unplaced.add(storage)
        return tensor

    factory.__qualname__ = real.__name__  # which is how pickle finds it
    return factory


def factories(module: Any, written: tuple[str, ...] = _FACTORIES) -> dict[str, Any]:
    derived = ("_like", "as_tensor", "asarray", "normal")
    return {
        name: _factory(getattr(module, name), name in written, name.endswith(derived))
        for name in (*written, *_UNWRITTEN_FACTORIES)
        if hasattr(module, name)
    }


def allocating_methods() -> list[Patch]:
    stand_ins = {
        name: _factory(getattr(torch.Tensor, name), name in _METHODS, derives=True)
        for name in (*_METHODS, *_UNWRITTEN_METHODS)
    }
    return on_tensors(stand_ins, Role.RELAY)


@untraced
def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    device = kwargs.get("device", args[0] if args else None)
    if not names_cuda(device):
        return tensor.to(*args, **kwargs)
    check_ordinal(device)
    dtypes = [arg for arg in (*args, kwargs.get("dtype")) if isinstance(arg, torch.dtype)]
    home = current().home_of(tensor, dtypes[0] if dtypes else tensor.dtype)
    if "device" in kwargs:
        kwargs["device"] = home
    else:
        args = (home, *args[1:])
    moved = tensor.to(*args, **kwargs)
    # `x.to(y.device)` passes the `CUDA` object itself. It must not copy a tensor that was made with
    # no device, or a wrapper would write to a copy of its caller's tensor.
    from_host = _among(tensor, _downloaded) or (device is not CUDA and _among(tensor, _unplaced))
    if on_host(tensor) and not (kwargs.get("non_blocking") or any(arg is True for arg in args)):
        current().waits(_BLOCKING_UPLOAD)
    return moved.clone() if moved is tensor and from_host else moved


@untraced
def _cuda(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any
) -> torch.Tensor:
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


@untraced
def _cpu(tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    if not _on_gpu(tensor) or on_host(tensor):
        return tensor.cpu(**kwargs)
    current().waits(".cpu()")
    copy = tensor.to(CPU, copy=True, **kwargs)
    if (storage := storage_of(copy)) is not None:
        _downloaded.add(storage)
    return copy


def _reading(method: str) -> Callable[..., Any]:
    """Wrap a method that reads a tensor's values without a torch op, to report the host sync."""

    @untraced
    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        mode = current()
        if _on_gpu(tensor) and not on_host(tensor):
            mode.waits(f".{method}()")
        if not mode.has_values(tensor):
            # This copy is a torch op, so the dry run can supply values for it or refuse it.
            tensor = tensor.to(CPU, copy=True)
        return getattr(tensor, method)(*args, **kwargs)

    return read


@untraced
def _type(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda.") if _on_gpu(tensor) else tensor.type()
    if isinstance(dtype, str):
        dtype = dtype.replace(".cuda.", ".")
    return tensor.type(dtype, *args, **kwargs)


def tensor_patches() -> list[Patch]:
    queries = {
        "device": property(lambda tensor: CUDA if _on_gpu(tensor) else tensor.device),
        "is_cuda": property(lambda tensor: _on_gpu(tensor) or tensor.is_cuda),
        "is_cpu": property(lambda tensor: tensor.is_cpu and not _on_gpu(tensor)),
        "is_meta": property(lambda tensor: tensor.is_meta and not _on_gpu(tensor)),
        "get_device": untraced(lambda tensor: 0 if _on_gpu(tensor) else tensor.get_device()),
        "cpu": _cpu,
        "tolist": _reading("tolist"),
        "numpy": _reading("numpy"),
        "type": _type,
    }
    moves = {
        "to": _to,
        "cuda": _cuda,
        "pin_memory": untraced(lambda tensor, device=None: tensor),
        "record_stream": untraced(lambda tensor, stream: None),
    }
    return [*on_tensors(queries), *on_tensors(moves, Role.RELAY)]


@untraced
def _data_ptr(tensor: torch.Tensor) -> int:
    return current().address_of(tensor)


def address_watch() -> list[Patch]:
    return on_tensors({"data_ptr": _data_ptr})
