"""Load extensions against the stand-in library, and make each call of one an `ExtensionCall`."""

import atexit
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake

from kernelgauge.bridge.cuda import stand_in
from kernelgauge.bridge.cuda.autograd import adopt_nodes, next_node_number
from kernelgauge.bridge.cuda.calls import ExtensionCall
from kernelgauge.bridge.cuda.entries import Entries
from kernelgauge.bridge.cuda.operators import intercept_operators
from kernelgauge.bridge.cuda.server import RequestServer
from kernelgauge.bridge.cuda.views import NamedView, named_tensors
from kernelgauge.model.errors import Unsupported

T = TypeVar("T")

# What torch says if it was built for the CPU, if there is no driver, and if the cards are hidden.
_NEEDS_A_REAL_GPU: Final = re.compile(
    "ATen_cuda library|not linked with support for cuda|Cannot access accelerator"
    "|NVIDIA driver|CUDA driver version is insufficient|CUDA driver is a stub"
    "|No CUDA GPUs are available|no CUDA-capable device"
)


def _is_cuda_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator) and value.device.type == "cuda"


class Extensions:
    """A process has one of these, since a library that is loaded stays."""

    def __init__(self) -> None:
        library = stand_in.library()
        self._entries, self._server = Entries(self._run), RequestServer()
        self._kept: dict[int, NamedView] = {}
        self._interception = intercept_operators()
        self._callback = stand_in.Server(self._server.serve)
        library.kernelgauge_connect(self._callback)
        atexit.register(library.kernelgauge_connect, None)

    def libraries(self) -> Sequence[Path]:
        return [stand_in.library_path()]

    def load(self, library: Path, load: Callable[[], T]) -> T:
        self._server.stray_problem = None
        loaded = self._entries.adopting(load)
        if self._server.stray_problem is not None:  # of a static's constructor
            raise self._server.stray_problem
        return loaded

    def _make_call(self, name: str) -> ExtensionCall:
        return ExtensionCall(name, self._kept)

    def _run(self, name: str, arguments: Mapping[str, Any], function: Callable[[], Any]) -> Any:
        if any(is_fake(tensor) for _, tensor in named_tensors("", arguments)):
            return function()  # `torch.compile` is tracing, and no kernel can be launched.
        call, first_node, result = self._make_call(name), next_node_number(), None
        if any(map(_is_cuda_generator, arguments.values())):
            call.keep(
                Unsupported(f"{name} is given a CUDA generator, and only the default one works")
            )
        stand_in.library().cudaGetLastError()  # No case may fail for an error of an earlier one.
        call.begin(arguments)
        try:
            if call.problem is None:
                result = function()
        except RuntimeError as error:
            if _NEEDS_A_REAL_GPU.search(str(error)):
                reason = str(error).splitlines()[0].partition(". ")[0]
                call.keep(
                    Unsupported(f"{name} needs a part of torch that is not emulated: {reason}")
                )
            raise
        finally:
            call.end(result)
        adopt_nodes([result, arguments], first_node, self._make_call)
        return result
