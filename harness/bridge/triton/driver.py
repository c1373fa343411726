"""A stand-in for Triton's driver."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import ty_to_cpp

from kernelgauge.bridge.launch_mode import CUDA, current
from kernelgauge.bridge.torch.fake_cuda.cuda_api import CUDA_MODULE, gcn_arch_name, set_device
from kernelgauge.bridge.torch.fake_cuda.patching import Patch
from kernelgauge.bridge.torch.fake_cuda.placement import ordinal_of
from kernelgauge.bridge.triton.binding import target_of
from kernelgauge.model import gpus
from kernelgauge.model.errors import Unsupported


class _Utilities:
    def get_device_properties(self, device: Any = 0) -> dict[str, Any]:
        gpu = current().gpu
        properties: dict[str, Any] = {
            "max_shared_mem": gpu.shared_per_block,
            "max_num_regs": gpus.REGISTERS_PER_MULTIPROCESSOR,
            "multiprocessor_count": gpu.multiprocessors,
            "warpSize": gpu.warp_size,
            "sm_clock_rate": gpu.clock_khz,
            "mem_clock_rate": gpu.memory_clock_khz,
            "mem_bus_width": gpu.memory_bus_bits,
        }
        if gpu.is_amd:
            properties["arch"] = gcn_arch_name(gpu)
            properties["max_threads_per_sm"] = gpu.threads_per_multiprocessor
            properties["cooperativeLaunch"] = 1
        return properties

    def set_printf_fifo_size(self, size: int) -> None:
        pass


class Driver:
    """Stands in for Triton's driver, and describes the GPU of the current launch mode."""

    utils = _Utilities()
    map_python_to_cpp_type = staticmethod(ty_to_cpp)

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        return target_of(current().gpu)

    def get_device_capability(self, device: Any = 0) -> tuple[int, int]:
        return current().gpu.major, current().gpu.minor

    def get_current_device(self) -> int:
        return ordinal_of(None)

    def set_current_device(self, device: Any) -> None:
        set_device(device)

    def get_current_stream(self, device: Any = 0) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return CUDA if current().fakes_cuda else current().device

    def get_device_interface(self) -> Any:
        return CUDA_MODULE

    def get_benchmarker(self) -> Callable[..., Any]:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(0)

    def clear_cache(self, cache: torch.Tensor) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        what = f"{metadata.name} was compiled to machine code with triton.compile"
        current().fail(Unsupported(f"{what}; only launches of @triton.jit functions are emulated"))


def driver_patches() -> list[Patch]:
    return [(triton.runtime.driver, "_active", Driver())]
