"""What `torch.cuda`, `torch.accelerator` and `torch.version` tell users' code."""

import collections
import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from kernelgauge.bridge.launch_mode import cuda_is_faked, current
from kernelgauge.bridge.torch.dispatch.tracing import untraced
from kernelgauge.bridge.torch.fake_cuda import graphs, streams
from kernelgauge.bridge.torch.fake_cuda.generators import DEFAULT_GENERATOR
from kernelgauge.bridge.torch.fake_cuda.patching import Patch, override_attributes
from kernelgauge.bridge.torch.fake_cuda.placement import ordinal_of
from kernelgauge.bridge.torch.fake_cuda.runtime import current_runtime
from kernelgauge.model import gpus

_CUDA_VERSION = "12.8"
_HIP_VERSION = "7.0.51831"
_ROCM_VERSION = "7.0.0"
_LEGACY_TYPES = (
    "Bool",
    "Byte",
    "Char",
    "Short",
    "Int",
    "Long",
    "Half",
    "BFloat16",
    "Float",
    "Double",
)


def _properties(device: Any = None) -> Any:
    ordinal_of(device)
    return _properties_of(current().gpu)


def gcn_arch_name(gpu: gpus.Gpu) -> str:
    """The name with its features appended, as in ROCm, so that it does not equal "gfx942"."""
    return f"{gpu.arch}:sramecc+:xnack-" if gpu.is_amd else gpu.name


@functools.cache
def _properties_of(gpu: gpus.Gpu) -> Any:
    """The card's properties as a named tuple, which Dynamo takes as a constant."""
    without_opt_in = gpu.shared_per_block if gpu.is_amd else gpus.STATIC_SHARED_PER_BLOCK
    fields = {
        "name": gpu.name,
        "gcnArchName": gcn_arch_name(gpu),
        "major": gpu.major,
        "minor": gpu.minor,
        "multi_processor_count": gpu.multiprocessors,
        "total_memory": gpu.memory,
        "L2_cache_size": gpu.l2_cache,
        "shared_memory_per_block": without_opt_in,
        "shared_memory_per_block_optin": gpu.shared_per_block,
        "shared_memory_per_multiprocessor": gpu.shared_per_multiprocessor,
        "regs_per_multiprocessor": gpus.REGISTERS_PER_MULTIPROCESSOR,
        "max_threads_per_block": gpus.THREADS_PER_BLOCK,
        "max_threads_per_multi_processor": gpu.threads_per_multiprocessor,
        "warp_size": gpu.warp_size,
        "clock_rate": gpu.clock_khz,
        "memory_clock_rate": gpu.memory_clock_khz,
        "memory_bus_width": gpu.memory_bus_bits,
        "is_integrated": 0,
        "is_multi_gpu_board": 0,
        "pci_bus_id": 0,
        "pci_device_id": 0,
        "pci_domain_id": 0,
        "uuid": str(uuid.UUID(int=0)),
    }
    return collections.namedtuple("DeviceProperties", fields)(**fields)


def set_device(device: Any) -> None:
    index = ordinal_of(device)
    if runtime := current_runtime():
        runtime.current_device = index


class _DeviceGuard:
    def __init__(self, device: Any = None) -> None:
        self.idx = ordinal_of(device)
        self._before = 0

    def __enter__(self) -> None:
        self._before = ordinal_of(None)
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self._before)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


@contextlib.contextmanager
def _nvtx_range(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


_NO_OPS = (
    *("init", "empty_cache", "ipc_collect", "_sleep", "set_sync_debug_mode"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"),
    *("set_per_process_memory_fraction", "seed", "seed_all"),
)
_ZEROS = (
    "get_sync_debug_mode",
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)
_SHARED: dict[str, Any] = {
    **dict.fromkeys(_NO_OPS, _always(None)),
    **dict.fromkeys(_ZEROS, _always(0)),
    "is_available": _always(True),
    "synchronize": lambda device=None: streams.host_waits(
        "torch.cuda.synchronize()", everything=True
    ),
    "device_count": lambda: runtime.device_count if (runtime := current_runtime()) else 1,
    **dict.fromkeys(
        ("current_device", "current_device_index", "current_device_idx"), lambda: ordinal_of(None)
    ),
    "memory_stats": lambda *args, **kwargs: collections.defaultdict(int),
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
}
_CUDA: dict[str, Any] = {
    **_SHARED,
    "is_initialized": _always(True),
    "is_bf16_supported": _always(True),
    "is_tf32_supported": _always(True),
    "is_current_stream_capturing": graphs.is_capturing,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_capability": lambda device=None: (current().gpu.major, current().gpu.minor),
    "get_arch_list": lambda: [current().gpu.arch],
    "mem_get_info": lambda device=None: (current().gpu.memory,) * 2,
    "set_device": set_device,
    "device": _DeviceGuard,
    "device_of": _DeviceGuard,
    "_DeviceGuard": _DeviceGuard,
    "Stream": streams.Stream,
    "ExternalStream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.on_stream,
    "default_stream": _always(streams.DEFAULT_STREAM),
    "CUDAGraph": graphs.Graph,
    "graph": graphs.graph,
    "graph_pool_handle": graphs.pool_handle,
    "manual_seed": _seed,
    "manual_seed_all": _seed,
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda device=None: DEFAULT_GENERATOR.get_state(),
    "get_rng_state_all": lambda: [DEFAULT_GENERATOR.get_state()],
    "set_rng_state": lambda new_state, device=None: DEFAULT_GENERATOR.set_state(new_state),
    "set_rng_state_all": lambda new_states: DEFAULT_GENERATOR.set_state(new_states[0]),
    "default_generators": (DEFAULT_GENERATOR,),
    **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _LEGACY_TYPES},
}
_ACCELERATOR: dict[str, Any] = {
    **_SHARED,
    "current_accelerator": _always(torch.device("cuda")),
    "set_device_index": set_device,
    "set_device_idx": set_device,
    "device_index": _DeviceGuard,
    "get_memory_info": _CUDA["mem_get_info"],
}
_NVTX: dict[str, Any] = {
    **dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _always(0)),
    "range": _nvtx_range,
}

# The device interface that Triton's driver hands to `do_bench`, whether or not CUDA is faked.
CUDA_MODULE = SimpleNamespace(**_CUDA)


def while_faked(module: Any, stand_ins: dict[str, Any]) -> dict[str, Any]:
    """Wrap each stand-in so that it calls the real function whenever CUDA is not faked.

    A name taken with `from torch.cuda import ...` outlives the launch mode it was imported in.
    """

    def switching(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        @untraced
        def function(*args: Any, **kwargs: Any) -> Any:
            return (stand_in if cuda_is_faked() else real)(*args, **kwargs)

        return function

    return {
        name: value if isinstance(value, type | tuple) else switching(getattr(module, name), value)
        for name, value in stand_ins.items()
        if hasattr(module, name)
    }


def cuda_patches() -> list[Patch]:
    tables = [
        (torch.cuda, _CUDA),
        (torch.cuda.memory, _CUDA),
        (torch.cuda.random, _CUDA),
        (torch.cuda.streams, _CUDA),
        (torch.cuda.graphs, _CUDA),
        (torch.cuda.nvtx, _NVTX),
        (torch.accelerator, _ACCELERATOR),
        (torch.backends.cuda, {"is_built": _always(True)}),
    ]
    return [override_attributes(module, while_faked(module, table)) for module, table in tables]


def version_patches(amd: bool) -> list[Patch]:
    if amd:
        rocm = getattr(torch.version, "rocm", None) or _ROCM_VERSION
        versions = {"cuda": None, "hip": torch.version.hip or _HIP_VERSION, "rocm": rocm}
    else:
        versions = {"cuda": torch.version.cuda or _CUDA_VERSION, "hip": None, "rocm": None}
    return [override_attributes(torch.version, versions)]
