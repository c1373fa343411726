"""Route Triton's launches and autotuners to the current launch mode."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.compiler import ASTSource
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable, JITFunction

from kernelgauge.bridge.launch_mode import STACK, current
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.patching import Patch, without_overrides
from kernelgauge.bridge.triton.launch import TritonCall
from kernelgauge.bridge.triton.ptx_launch import PtxCall
from kernelgauge.bridge.triton.torch_launches import is_part_of_an_operator
from kernelgauge.model.errors import UsageError

_INTERPRETER_SET = (
    "TRITON_INTERPRET is set, so kernels would run in Triton's interpreter, unchecked: unset it"
)

_real_run = JITFunction.run
_real_autotuned_run = Autotuner.run
_real_cache_key = JITCallable.cache_key
_real_make_ir = ASTSource.make_ir

_Suspend = Callable[[], contextlib.AbstractContextManager[None]]


def call_type(function: Any) -> type[TritonCall]:
    """This picks the engine. Gluon has no TTIR, so its kernels run as PTX."""
    return PtxCall if function.is_gluon() else TritonCall


def _routes(suspend: _Suspend) -> list[Patch]:
    """A launch goes straight to Triton if it is torch's own, or if no launch mode is left.

    The latter happens when a reference to `kernel.run` outlives the mode.
    """

    @untraced
    def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if STACK and not is_part_of_an_operator(function):
            return STACK[-1].launch(call_type(function)(function, grid, args, kwargs, warmup))
        with suspend():
            return _real_run(function, *args, grid=grid, warmup=warmup, **kwargs)

    @untraced
    def autotuned_run(autotuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if STACK and not is_part_of_an_operator(autotuner):
            return STACK[-1].tuner.run(autotuner, args, kwargs)
        with suspend():
            return _real_autotuned_run(autotuner, *args, **kwargs)

    return [(JITFunction, "run", run), (Autotuner, "run", autotuned_run)]


def _cache_key(function: Any) -> str:
    """Compute Triton's cache key with the modules' real class in place.

    Triton recognises a module by its exact type. This and `_make_ir` let a kernel refer to `torch`.
    """
    with without_overrides() if function.hash is None else contextlib.nullcontext():
        return _real_cache_key.__get__(function)


@functools.wraps(_real_make_ir)  # torch reads its signature
def _make_ir(*args: Any, **kwargs: Any) -> Any:
    with without_overrides([torch]):
        return _real_make_ir(*args, **kwargs)


def _bench(autotuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
    return current().tuner.rank(autotuner, config, args, kwargs)


def _check_disk_cache(autotuner: Any, key: Any, configs: Any, bench: Callable[[], None]) -> bool:
    return current().tuner.check_disk_cache(autotuner, key, configs, bench)


def _interpreted_run(*args: Any, **kwargs: Any) -> None:
    raise UsageError(_INTERPRETER_SET)


def launch_hooks(suspend: _Suspend) -> list[Patch]:
    """Inside `suspend()`, no launch mode and none of its patches apply."""
    if not isinstance(triton.language.sum, JITFunction):
        raise UsageError(_INTERPRETER_SET)
    return [
        *_routes(suspend),
        (JITCallable, "cache_key", property(_cache_key)),
        (ASTSource, "make_ir", _make_ir),
        (Autotuner, "_bench", _bench),
        (Autotuner, "check_disk_cache", _check_disk_cache),
        (InterpretedFunction, "run", _interpreted_run),
    ]
