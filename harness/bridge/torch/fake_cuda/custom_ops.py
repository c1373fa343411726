"""Send CPU tensors to the kernels that `torch.library` ops have registered for CUDA."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from kernelgauge.bridge.torch.dispatch.operators import TORCH_NAMESPACES
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.patching import Patches

_CPU_KEYS = {"CUDA": "CPU", "AutogradCUDA": "AutogradCPU", "AutocastCUDA": "AutocastCPU"}

_real_impl = torch.library.Library.impl


class CudaKernels:
    """While on, each op's CUDA kernel is its CPU kernel too, even if it has one of its own.

    Running the op's CPU fallback instead would pass without ever checking the kernel.
    """

    def __init__(self) -> None:
        self._on = False
        self._libraries: dict[str, Any] = {}
        self._registered: list[str] = []  # entries of torch's table: "namespace/name/key"
        self._table_size = -1
        self._patches = Patches([(torch.library.Library, "impl", self._watching_impl())])

    def switch(self, on: bool) -> None:
        if on == self._on:
            return
        self._on = on
        self._patches.switch(on)
        if on:
            self._catch_up()
        while self._libraries and not on:
            self._libraries.popitem()[1].reset()

    def _watching_impl(self) -> Callable[..., None]:
        def impl(library: Any, op_name: Any, *args: Any, **kwargs: Any) -> None:
            if library.ns in TORCH_NAMESPACES:
                return _real_impl(library, op_name, *args, **kwargs)
            name = op_name if isinstance(op_name, str) else op_name.name()
            entries = [f"{library.ns}/{name.rpartition('::')[2]}/{key}" for key in _CPU_KEYS]
            # Remove the op's mirrored kernels first, so that a new CPU kernel neither clashes with
            # them nor hides them.
            for entry in self._libraries.keys() & entries:
                self._libraries.pop(entry).reset()
            try:
                _real_impl(library, op_name, *args, **kwargs)
            finally:
                self._table_size = -1  # the next `_catch_up` reads the table again
                for entry in torch.library._impls.intersection(entries):
                    self._mirror(entry)

        return impl

    def _catch_up(self) -> None:
        table = torch.library._impls
        if len(table) != self._table_size:  # it has thousands of entries, and seldom changes
            self._table_size = len(table)
            self._registered = [entry for entry in table if entry.endswith("CUDA")]
        for entry in self._registered:
            if entry in table:
                self._mirror(entry)

    def _mirror(self, entry: str) -> None:
        namespace, name, key = entry.split("/")
        if key not in _CPU_KEYS or namespace in TORCH_NAMESPACES or entry in self._libraries:
            return
        library = torch._C._dispatch_library("IMPL", namespace, "", __file__, 0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding the op's own CPU kernel
            library.impl(name, _CPU_KEYS[key], _forwarder(namespace, name, key))
        self._libraries[entry] = library


def _forwarder(namespace: str, name: str, key: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    keys = DispatchKeySet(DispatchKey.CUDA).add(getattr(DispatchKey, key))
    # An autocast rule calls its op again, having switched off only CUDA's autocast.
    excluded = DispatchKey.AutocastCPU if key == "AutocastCUDA" else DispatchKey.Undefined

    @untraced
    def forward(*args: Any, **kwargs: Any) -> Any:
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(excluded)):
            return op.redispatch(keys, *args, **kwargs)

    return forward
