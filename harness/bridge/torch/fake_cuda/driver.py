"""Stand-ins for Triton's driver and for the compiled kernel that a launch returns."""

import hashlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import ty_to_cpp

from kernelgauge.bridge.launch_mode import CUDA, current
from kernelgauge.bridge.torch.fake_cuda.cuda_api import CUDA_MODULE, gcn_arch_name, set_device
from kernelgauge.bridge.torch.fake_cuda.placement import ordinal_of
from kernelgauge.bridge.triton.assembly import LaunchCompiler
from kernelgauge.bridge.triton.binding import KernelCall, Specialization, target_of
from kernelgauge.model import gpus
from kernelgauge.model.errors import Unsupported

# Nothing is compiled to machine code, but host code divides by these to size a persistent grid.
_NOMINAL_REGISTERS = 64
_NOMINAL_SHARED = 1024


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


class CompiledStandIn:
    """What a launch or a warm-up returns. Libraries keep it, to launch without binding again."""

    n_regs = _NOMINAL_REGISTERS
    n_spills = 0
    n_max_threads = gpus.THREADS_PER_BLOCK
    function = module = packed_metadata = None

    def __init__(
        self,
        call: KernelCall,
        specialization: Specialization | None = None,
        compiler: LaunchCompiler | None = None,
    ) -> None:
        self.name = specialization.name if specialization else call.function.__name__
        self._compiler = compiler
        self._jitted = call.function
        parameters = call.function.arg_names
        self._options = {key: value for key, value in call.kwargs.items() if key not in parameters}
        self._specialization = specialization

    @property
    def metadata(self) -> SimpleNamespace:
        options = vars(self._specialization.options) if self._specialization else self._options
        return SimpleNamespace(**options, name=self.name, shared=_NOMINAL_SHARED)

    @property
    def hash(self) -> str:
        """The same for launches that would share compiled code."""
        code = self._specialization.lowered.text if self._specialization else ""
        return hashlib.sha256(f"{code}{self.metadata}".encode()).hexdigest()

    @property
    def asm(self) -> dict[str, str]:
        assembly = _Assembly(
            {"ttir": self._specialization.lowered.text} if self._specialization else {}
        )
        assembly.compiler = self._compiler
        return assembly

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *ignored: Any) -> None:
        pass

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch(*args: Any, stream: Any = None) -> None:
            current().launch(KernelCall(self._jitted, grid, args, self._options, warmup=False))

        return launch

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        # The stream, the function, two kinds of metadata and two hooks precede the arguments.
        self[x, y, z](*rest[6:])


class _Assembly(dict[str, str]):
    compiler: LaunchCompiler | None = None

    def __missing__(self, stage: str) -> str:
        stages = ("ttgir", "amdgcn" if current().gpu.is_amd else "ptx")
        if self.compiler is not None and stage in stages:
            return self.compiler.assembly()[stages.index(stage)]
        current().fail(Unsupported(f"an emulated kernel has no {stage}"))
