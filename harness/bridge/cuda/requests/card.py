"""Requests about the card, the current device and the default generator."""

import ctypes
import functools
from typing import Final

import torch

from kernelgauge.bridge.cuda.calls import ExtensionCall
from kernelgauge.bridge.cuda.limits import blocks_per_multiprocessor
from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.torch.fake_cuda.cuda_api import CUDA_MODULE
from kernelgauge.bridge.torch.fake_cuda.generators import DEFAULT_GENERATOR
from kernelgauge.model import gpus

SUCCESS: Final = 0  # These are values of cudaError_t.
INVALID_VALUE: Final = 1
INVALID_DEVICE: Final = 101


class CardFacts(ctypes.Structure):
    """`Card` in native/runtime/devices.cpp."""

    _fields_ = (("name", ctypes.c_char_p), ("numbers", ctypes.c_int64 * 13))


@functools.cache
def _facts_of(gpu: gpus.Gpu) -> CardFacts:
    numbers = (
        *(gpu.major, gpu.minor, gpu.multiprocessors, gpu.memory, gpu.l2_cache),
        *(gpus.STATIC_SHARED_PER_BLOCK, gpu.shared_per_block, gpu.shared_per_multiprocessor),
        *(gpu.threads_per_multiprocessor, blocks_per_multiprocessor(gpu)),
        *(gpu.clock_khz, gpu.memory_clock_khz, gpu.memory_bus_bits),
    )
    return CardFacts(gpu.name.encode(), numbers)


class CardRequests:
    def describe_card(self, answer: int) -> None:
        facts = _facts_of(current().gpu)
        ctypes.memmove(answer, ctypes.byref(facts), ctypes.sizeof(facts))

    def count_devices(self) -> int:
        return int(CUDA_MODULE.device_count())

    def get_device(self) -> int:
        return int(CUDA_MODULE.current_device())

    def set_device(self, index: int) -> int:
        if not 0 <= index < self.count_devices():
            return INVALID_DEVICE
        CUDA_MODULE.set_device(index)
        return SUCCESS


class GeneratorRequests:
    def get_seed(self, call: ExtensionCall) -> int:
        return torch.initial_seed()

    def set_seed(self, call: ExtensionCall, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def get_offset(self, call: ExtensionCall) -> int:
        return DEFAULT_GENERATOR.get_offset()

    def set_offset(self, call: ExtensionCall, offset: int) -> None:
        DEFAULT_GENERATOR.set_offset(offset)
