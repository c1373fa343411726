"""Torch's operators, as an extension calls them: on labelled tensors, and with CUDA devices.

Each runs on the plain tensors, as if Python had called it. So autograd, the launch mode and every
dispatch mode see it as usual.
"""

from typing import Any, Final

import torch

from kernelgauge.bridge.cuda.calls import ExtensionCall, running_call
from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.memory import storage_of
from kernelgauge.bridge.torch.dispatch.operators import flat, operator
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.placement import ordinal_of, real_device, settle
from kernelgauge.bridge.torch.fake_cuda.places import ON_GPUS, Place, place_of
from kernelgauge.bridge.torch.fake_cuda.streams import host_waits
from kernelgauge.bridge.torch.fake_cuda.tensor_api import BLOCKING_UPLOAD
from kernelgauge.bridge.torch.guard_bands import MADE
from kernelgauge.model.errors import Unsupported

_INTERCEPTING_KEY: Final = "TESTING_ONLY_GenericMode"  # as in native/torch/labels.h
_TRANSFERS: Final = ("to", "_to_copy", "type_as")
_LEAVE_THEIR_BASE: Final = ("as_strided", "set")  # their result may reach beyond their argument


def intercept_operators() -> torch.library.Library:
    """Operators come here for as long as the result lives, but only from an extension's code."""
    library = torch.library.Library("_", "IMPL")
    library.fallback(_intercepted, _INTERCEPTING_KEY)
    return library


@untraced
def _intercepted(op: Any, *args: Any, **kwargs: Any) -> Any:
    call = running_call()
    assert call is not None
    with call.outside():
        if call.problem is not None:
            raise RuntimeError("kernelgauge stopped this call of the extension")
        call.take_back([args, kwargs])
        call.await_blocking_streams()
        try:
            return _run(call, op, args, kwargs)
        except NotImplementedError as error:
            reason = str(error).partition(". ")[0]
            call.keep(Unsupported(f"{call.name} calls {op}, which a CPU cannot run: {reason}"))
            raise


def _run(call: ExtensionCall, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, given = operator(op).name, flat([args, *kwargs.values()])
    if op.namespace == "aten":
        if name == "record_stream":
            return None
        if name == "is_pinned":
            return place_of(args[0]) is Place.PINNED
    place = _place_of_results(call, name, args, kwargs, given)
    if name in ("pin_memory", "_pin_memory"):
        result = args[0].clone()
    elif name in _TRANSFERS and place is not _place_in(call, args[0]):
        result = _transfer(op, args, kwargs, place)
    else:
        result = _call(op, args, kwargs, place)
    known, made = {storage_of(tensor) for tensor in given}, f"{MADE} `{name}`"
    for tensor in flat([result]):
        if (storage := storage_of(tensor)) is None:
            continue
        if storage in known:
            is_on_gpu = any(call.is_on_gpu(base) for base in given if storage_of(base) is storage)
            call.admit(tensor, is_on_gpu, made if name in _LEAVE_THEIR_BASE else None)
        elif place.is_host or op.namespace != "aten":  # A library's operator may keep its result.
            call.admit(settle(tensor, place), not place.is_host, made)
        else:
            call.admit_temporary(settle(tensor, place), made)
    return result


def _place_in(call: ExtensionCall, tensor: torch.Tensor) -> Place:
    return ON_GPUS[ordinal_of(tensor)] if call.is_on_gpu(tensor) else Place.HOST


def _place_of_results(
    call: ExtensionCall,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    given: list[torch.Tensor],
) -> Place:
    if kwargs.get("pin_memory") or name in ("pin_memory", "_pin_memory"):
        return Place.PINNED
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.device):
            return ON_GPUS[ordinal_of(value)] if value.type == "cuda" else Place.HOST
    if name in _TRANSFERS:
        return _place_in(call, given[-1])  # that of `other`, if there is one
    return next((_place_in(call, tensor) for tensor in given if call.is_on_gpu(tensor)), Place.HOST)


def _real(value: Any) -> Any:
    if isinstance(value, torch.device):
        return real_device(value)
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None  # The stand-in's default generator shares its numbers with the CPU's.
    return value


def _call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place) -> Any:
    mode, about = current(), operator(op)
    args = tuple(map(_real, args))
    kwargs = {key: _real(value) for key, value in kwargs.items()}
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if "device" not in kwargs or about.name in _TRANSFERS or op.namespace != "aten":
        return op(*args, **kwargs)
    tensor = op(*args, **kwargs) if place.is_host else mode.allocate(op, args, kwargs)
    if about.name.startswith(("empty", "new_empty")):
        mode.left_unwritten(tensor)
    return tensor


def _transfer(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place) -> torch.Tensor:
    """A copy to another device, though both may really be the CPU."""
    source = args[0]
    if place.is_host:
        result = _call(op, args, kwargs, place)
    else:
        home = current().home_of(source, kwargs.get("dtype") or source.dtype)
        args = tuple(home if isinstance(value, torch.device) else value for value in args)
        result = _call(op, args, kwargs | {"device": home} if "device" in kwargs else kwargs, place)
    if storage_of(result) is storage_of(source):
        result = result.clone()
    if not (kwargs.get("non_blocking") or any(value is True for value in args)):
        host_waits(".cpu()" if place.is_host else BLOCKING_UPLOAD)
    return result
