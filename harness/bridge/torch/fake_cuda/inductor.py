"""Have Inductor generate Triton for fake CUDA, as it would for a GPU, and emulate that."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch._dynamo.backends.registry import lookup_backend

from kernelgauge.bridge.launch_mode import cuda_is_faked, current
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda.cuda_api import CUDA_MODULE
from kernelgauge.bridge.torch.fake_cuda.patching import Patch
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.model.errors import describe

_real_call = torch._TorchCompileInductorWrapper.__call__

_AS_TRITON = {
    "cpu_backend": "triton",
    "compile_threads": 1,  # a worker process would not have these patches
    "triton.cudagraphs": False,
    "max_autotune": False,  # there is nothing to time
    "coordinate_descent_tuning": False,
}


def _unchecked(compiled: Callable[..., Any], why: str) -> Callable[..., Any]:
    @untraced
    def call(*args: Any) -> Any:
        if cuda_is_faked() and current_runtime():
            current().gaps.append(f"The GPU code of a torch.compile graph was not checked: {why}")
        return compiled(*args)

    return call


def _compile(backend: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    if current_runtime() is None:  # a reference or a baseline, which is better run natively
        why = "it had been compiled for the CPU, outside the kernel's call"
        return _unchecked(_or_eager(backend, graph, inputs, options), why)
    _emulate_kernels()
    as_triton = copy.copy(backend)
    as_triton.config = backend.config | _AS_TRITON
    return _or_eager(as_triton, graph, inputs, options)


def _or_eager(backend: Any, graph: Any, inputs: Any, options: Any) -> Any:
    from torch._inductor.exc import InductorError

    spare = copy.deepcopy(graph)
    try:
        return _real_call(backend, graph, inputs, **options)
    except InductorError as error:
        why = f"Inductor failed on the CPU with {describe(error.inner_exception)}"
        return _unchecked(lookup_backend("aot_eager")(spare, inputs), why)


def _launch(autotuner: Any, *args: Any, stream: Any = None, **ignored: Any) -> None:
    """Launch the `@triton.jit` function with its first config."""
    function, config = autotuner.fn, autotuner.configs[0]
    args, grid = autotuner._interpret_args_grid(args, config)
    given = dict(
        zip((param.name for param in function.params if not param.is_constexpr), args, strict=True)
    )
    constants = autotuner.triton_meta["constants"] | config.kwargs
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    # Inductor sets an allocator for each launch, in whichever thread makes it.
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
    with CUDA_MODULE.device_of(args[0]):  # as the code for a GPU does
        function[grid](**(constants | given), **options)


@functools.cache
def _emulate_kernels() -> None:
    """Patch Inductor permanently, since a graph's backward is compiled when it is first needed.

    Nothing changes for a kernel that was generated for a real GPU, or outside fake CUDA.
    """
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    real_precompile, real_set_driver = CachingAutotuner.precompile, triton_helpers.set_driver_to_cpu

    def precompile(autotuner: Any, *args: Any, **kwargs: Any) -> None:
        if not (cuda_is_faked() and autotuner.device_props.type == "cpu"):
            return real_precompile(autotuner, *args, **kwargs)
        autotuner.run = functools.partial(_launch, autotuner)

    CachingAutotuner.precompile = precompile  # type: ignore[method-assign, assignment]
    triton_helpers.set_driver_to_cpu = lambda: None if cuda_is_faked() else real_set_driver()


def inductor_patches() -> list[Patch]:
    return [(torch._TorchCompileInductorWrapper, "__call__", _compile)]
