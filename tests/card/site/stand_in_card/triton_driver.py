"""Triton's CUDA driver, less the parts that need libcuda."""

from typing import Any

from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver

from stand_in_card import identity
from stand_in_card.library import card

# `do_bench` repeats a kernel until 100 ms have passed on the device. Clearing the cache takes that
# long on the virtual clock, so it times a single run.
_CACHE_BYTES = 100e6


class CardUtilities:
    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": identity.SHARED_BYTES_PER_BLOCK,
            "max_num_regs": 65536,
            "multiprocessor_count": identity.MULTIPROCESSORS,
            "warpSize": 32,
            "sm_clock_rate": identity.CLOCK_KHZ,
            "mem_clock_rate": identity.CLOCK_KHZ,
            "mem_bus_width": 5120,
        }

    def set_printf_fifo_size(self, size: int) -> None:
        pass


class CardDriver(CudaDriver):
    def __init__(self) -> None:
        GPUDriver.__init__(self)
        self.utils = CardUtilities()

    @staticmethod
    def is_active() -> bool:
        import torch  # noqa: F401 (this loads the library)

        return card.count() > 0

    def launcher_cls(self, source: Any, metadata: Any) -> None:
        raise NotImplementedError(
            "the stand-in card runs launches of @triton.jit functions, and no machine code"
        )

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, cache: None) -> None:
        card.spend(_CACHE_BYTES)
