"""Find the ways into a library as it is loaded: pybind, `torch.ops` and `torch.classes`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any, Final, TypeVar

import torch

from kernelgauge.bridge.launch_mode import STACK, cuda_is_faked
from kernelgauge.bridge.torch.dispatch.operators import TORCH_NAMESPACES, flat
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.placement import on_gpu

# The keys under which an operator's kernel gets a GPU's tensors. An alias stands for many keys, so
# its kernel is fetched under one for which no extension has a kernel of its own.
_FETCHED_UNDER: Final = {
    "CUDA": "CUDA",
    "AutogradCUDA": "AutogradCUDA",
    "AutocastCUDA": "AutocastCUDA",
    "Autograd": "AutogradXLA",
    "CompositeImplicitAutograd": "XLA",
    "CompositeExplicitAutograd": "XLA",
}

T = TypeVar("T")
Runner = Callable[[str, Mapping[str, Any], Callable[[], Any]], Any]
"""Takes a function's name, its arguments by name, and a callable that makes the call."""


def _registrations() -> set[tuple[str, str]]:
    """Each operator's name, with its overload, and the key of one of its kernels."""
    return {
        (name, key)
        for key in _FETCHED_UNDER
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
    }


def _kernel_of(name: str, key: str) -> Any:
    """It can still be called once another kernel has been registered over it."""
    parsed = torch._C._dispatch_key_parse(key)
    return torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, parsed)


def _are_on_the_host(tensors: list[torch.Tensor]) -> bool:
    return (
        cuda_is_faked()
        and bool(tensors)
        and all(tensor.is_cpu and not on_gpu(tensor) for tensor in tensors)
    )


def _script_classes() -> set[str]:
    names = map(_class_of, torch._C._jit_get_custom_class_schemas())  # type: ignore[attr-defined]
    return {name for name in names if name.startswith("__torch__.torch.classes.")}


def _class_of(method: Any) -> str:
    """Takes a method's schema."""
    return str(method.arguments[0].type) if method.arguments else ""


class _ScriptClass:
    """Stands for a class of `torch.classes`, whose constructor torch calls from C++."""

    def __init__(self, real: Any, name: str, wrap: Callable[..., Callable[..., Any]]) -> None:
        self._real, self._name, self._wrap = real, name, wrap

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrap(self._name, self._real.__call__)(*args, **kwargs)

    def __getattr__(self, static_method: str) -> Any:
        return self._wrap(static_method, getattr(self._real, static_method).__call__)


def _is_native(value: Any) -> bool:
    return isinstance(value, BuiltinFunctionType) or type(value).__name__ == "instancemethod"


def _for_host_code(value: Any) -> Any:
    return STACK[-1].scalar_for_host_code(value) if STACK and isinstance(value, float) else value


def _called(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    keywords = {name: _for_host_code(value) for name, value in kwargs.items()}
    return function(*map(_for_host_code, args), **keywords)


class Entries:
    """Sends each call of a library's functions, methods and operators through `run`."""

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._libraries: list[torch.library.Library] = []

    def adopting(self, load: Callable[[], T]) -> T:
        """`load` opens a library, and returns its module if it has one."""
        earlier_kernels, earlier_classes = _registrations(), _script_classes()
        loaded = load()
        if isinstance(loaded, ModuleType):
            self._adopt_module(loaded)
        for name, key in sorted(_registrations() - earlier_kernels):
            self._adopt_kernel(name, key)
        if classes := _script_classes() - earlier_classes:
            self._adopt_script_classes(classes)
        return loaded

    def _wrapped(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        @untraced
        def call_extension(*args: Any, **kwargs: Any) -> Any:
            arguments = {f"argument {at}": value for at, value in enumerate(args, 1)}
            return self._run(name, arguments | kwargs, lambda: _called(function, *args, **kwargs))

        # Dynamo breaks its graph here, as it does at the function itself.
        vars(call_extension)["_torchdynamo_disable"] = True
        return call_extension

    def _adopt_module(self, module: ModuleType) -> None:
        for name, value in list(vars(module).items()):
            if _is_native(value):
                setattr(module, name, self._wrapped(name, value))
            elif isinstance(value, ModuleType) and value.__spec__ is None:  # a submodule
                self._adopt_module(value)
            elif type(value).__name__ == "pybind11_type" and not value.__module__.startswith(
                "torch."
            ):
                self._adopt_class(value)

    def _adopt_class(self, owner: type) -> None:
        if hasattr(owner, "__members__"):  # an enum
            return
        for attribute, value in list(vars(owner).items()):
            name = f"{owner.__name__}.{attribute}"
            if isinstance(value, staticmethod) and _is_native(value.__func__):
                setattr(owner, attribute, staticmethod(self._wrapped(name, value.__func__)))
            elif type(value) is property and _is_native(getter := value.fget):
                assert getter is not None
                setter = value.fset and self._wrapped(name, value.fset)
                setattr(owner, attribute, property(self._wrapped(name, getter), setter))
            elif _is_native(value) and attribute not in ("__new__", "_pybind11_conduit_v1_"):
                setattr(owner, attribute, self._wrapped(name, value))

    def _adopt_script_classes(self, names: set[str]) -> None:
        """These are in `torch.classes`, whose methods are all called through `ScriptMethod`."""
        for name in names:
            *_, namespace, own_name = name.split(".")
            owner = getattr(torch.classes, namespace)
            setattr(
                owner, own_name, _ScriptClass(getattr(owner, own_name), own_name, self._wrapped)
            )
        call_method: Callable[..., Any] = torch._C.ScriptMethod.__call__

        @untraced
        def call_any_method(method: Any, *args: Any, **kwargs: Any) -> Any:
            call: Callable[..., Any] = functools.partial(call_method, method)
            if _class_of(method.schema) in names:
                call = self._wrapped(method.name, call)
            return call(*args, **kwargs)

        torch._C.ScriptMethod.__call__ = call_any_method  # type: ignore[method-assign, assignment]

    def _adopt_kernel(self, name: str, key: str) -> None:
        """Put a kernel in Python over an operator's, as those of `torch.library` are."""
        namespace = name.partition("::")[0]
        is_python = f"{name.replace('::', '/')}/{key}" in torch.library._impls
        if namespace in TORCH_NAMESPACES or is_python:
            return
        kernel = _kernel_of(name, _FETCHED_UNDER[key])
        # The fake GPU sends even the host's tensors to the kernel for CUDA.
        has_twin = key == "CUDA" and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        for_the_host = _kernel_of(name, "CPU") if has_twin else None

        @untraced
        def call_kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if for_the_host and _are_on_the_host(flat([args, *kwargs.values()])):
                return for_the_host.call_boxed(keys, *args, **kwargs)
            names = (parameter.name for parameter in kernel.op_handle.schema().arguments)
            arguments = dict(zip(names, args, strict=False)) | kwargs
            return self._run(
                name, arguments, lambda: _called(kernel.call_boxed, keys, *args, **kwargs)
            )

        library = torch.library.Library(namespace, "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding the kernel
            library.impl(name, call_kernel, key, with_keyset=True)
        self._libraries.append(library)
