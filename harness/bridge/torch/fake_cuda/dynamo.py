"""Fake CUDA for code that `torch.compile` traces. Importing this module imports Dynamo."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._triton
from torch._dynamo import output_graph
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.variables import (
    ConstantVariable,
    LambdaVariable,
    PythonModuleVariable,
    TensorVariable,
    VariableTracker,
)
from torch._dynamo.variables.ctx_manager import NullContextVariable
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

from kernelgauge.bridge.launch_mode import CPU, CUDA, cuda_is_faked, current
from kernelgauge.bridge.torch.fake_cuda.autocast import QUERIES
from kernelgauge.bridge.torch.fake_cuda.callers import Role, role_of
from kernelgauge.bridge.torch.fake_cuda.cuda_api import CUDA_MODULE
from kernelgauge.bridge.torch.fake_cuda.inductor import inductor_patches
from kernelgauge.bridge.torch.fake_cuda.patching import Patch, shown_to_users
from kernelgauge.bridge.torch.fake_cuda.placement import names_cuda, real_device
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime

_GUARDS = ("device", "device_of", "device_index", "stream", "range")
_CLASSES = ("Stream", "Event", "Generator")

# Renamed in torch 2.14.
_GETATTR = "var_getattr" if hasattr(TensorVariable, "var_getattr") else "tp_getattro_impl"

_real_getattr = getattr(TensorVariable, _GETATTR)
_real_call_method = TensorVariable.call_method
_real_module_getattr = getattr(PythonModuleVariable, _GETATTR)
_real_create_proxy = output_graph.SubgraphTracer.create_proxy
_real_create_node = PythonKeyTracer.create_node
_real_has_triton = torch.utils._triton.has_triton


def _role_in(tx: Any) -> Role:
    return role_of(tx.f_globals.get("__name__"))


def _appears_on_gpu(variable: Any, tx: Any) -> bool:
    return variable.device in (CPU, current().device) and _role_in(tx) is Role.USER


def _tensor_getattr(variable: Any, tx: Any, name: str) -> Any:
    answers = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}
    if name in answers and _appears_on_gpu(variable, tx):
        return ConstantVariable.create(answers[name])
    return _real_getattr(variable, tx, name)


def _tensor_call_method(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "get_device" and _appears_on_gpu(variable, tx):
        return ConstantVariable.create(0)
    if name == "cuda":
        name, args, kwargs = "to", [ConstantVariable.create(CUDA)], {}
    return _real_call_method(variable, tx, name, args, kwargs)


def _module_getattr(variable: Any, tx: Any, name: str) -> Any:
    """Queries such as `torch.cuda.get_device_properties` are answered while tracing."""
    module = variable.value
    stand_in = shown_to_users(module, name)
    if stand_in is None:
        return _real_module_getattr(variable, tx, name)
    if module is torch and name in QUERIES and _role_in(tx) >= Role.RELAY:
        return LambdaVariable(_folded(stand_in, tx))
    if module in (torch, torch.fft) or name in _CLASSES or _role_in(tx) < Role.USER:
        # The variable is built with no source, so that Dynamo installs no guard on it. The outcome
        # of a guard would depend on which frame evaluates it.
        return VariableTracker.build(tx, vars(module)[name])
    if name in _GUARDS:
        return LambdaVariable(lambda *args, **kwargs: NullContextVariable())
    if callable(stand_in):
        return LambdaVariable(_folded(stand_in, tx))
    return VariableTracker.build(tx, stand_in)


def _folded(query: Callable[..., Any], tx: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        values = [arg.as_python_constant() for arg in args]
        named = {name: arg.as_python_constant() for name, arg in kwargs.items()}
        return VariableTracker.build(tx, query(*values, **named))

    return call


def _create_proxy(
    tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
) -> Any:
    if kind == "call_method" and target == "to" and len(args) > 1 and names_cuda(args[1]):
        args = (args[0], real_device(args[1]), *args[2:])
    if kwargs and names_cuda(kwargs.get("device")):
        kwargs = {**kwargs, "device": real_device(kwargs["device"])}
    return _real_create_proxy(tracer, kind, target, args, kwargs, *rest, **options)


def _create_traced_node(
    tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
) -> Any:
    """A `make_fx` graph such as Helion's says "cuda". The runtime translates it back."""
    runtime = current_runtime()
    if runtime and kwargs.get("device") == CPU and torch._guards.TracingContext.try_get() is None:
        kwargs = {**kwargs, "device": CUDA}
        runtime.watch()
    return _real_create_node(tracer, kind, target, args, kwargs, *rest, **options)


def _has_triton() -> bool:
    """Claim that Triton is available, since Dynamo recognises a Triton launch only then.

    Inductor gets the real answer, because it would otherwise generate GPU code.
    """
    asker = sys._getframe(1).f_globals.get("__name__") or ""
    return (cuda_is_faked() and not asker.startswith("torch._inductor")) or _real_has_triton()


def _empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    """Inductor's own allocator goes round the dispatcher, where the runtime would not see it."""
    if not cuda_is_faked():
        return torch.empty_strided(size, stride, dtype=dtype, device=CPU)
    tensor = torch.empty_strided(size, stride, dtype=dtype, device=current().device)
    current().left_unwritten(tensor)
    return tensor


_INTERFACE = {
    "get_device_properties": CUDA_MODULE.get_device_properties,
    "get_compute_capability": lambda device=None: (
        current().gpu.amd_arch or current().gpu.capability
    ),
}


def module_patches() -> list[Patch]:
    return [(PythonModuleVariable, _GETATTR, _module_getattr)]


def dynamo_patches() -> list[Patch]:
    return [
        (TensorVariable, _GETATTR, _tensor_getattr),
        (TensorVariable, "call_method", _tensor_call_method),
        (output_graph.SubgraphTracer, "create_proxy", _create_proxy),
        (PythonKeyTracer, "create_node", _create_traced_node),
        *inductor_patches(),
        (torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided),
        (torch._C._dynamo.guards, "_empty_strided_cpu", _empty_strided),
        *((CudaInterface, name, staticmethod(query)) for name, query in _INTERFACE.items()),
        (
            CudaInterface.Worker,
            "get_device_properties",
            staticmethod(CUDA_MODULE.get_device_properties),
        ),
        (torch.utils._triton, "has_triton", _has_triton),
    ]
