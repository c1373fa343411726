"""Supply the parts of `torch._C` that a CUDA build has. torch's own `torch.cuda` runs on them."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import _C

from stand_in_card import graphs, identity, streams
from stand_in_card.library import card

# At its own sizes, kernelgauge's clock would spend minutes on the roofline and the cache flush.
_TIMING_SIZES = {"_LEAST_FLUSH_BYTES": 1 << 20, "_COPY_BYTES": 1 << 20, "_MATMUL_SIDE": 64}
_NVTX_CALLS = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")


def _initialize() -> None:
    if card.count() == 0:
        raise AssertionError("Torch not compiled with CUDA enabled")
    card.initialize()
    torch.cuda.default_generators = tuple(map(card.default_generator, range(card.count())))


def _properties(device: int) -> SimpleNamespace:
    # The clock asks for the properties before it reads its sizes. An import hook would not do,
    # since pytest imports the modules of a plugin's package by itself.
    if timing := sys.modules.get("kernelgauge.measure.timing.cuda"):
        vars(timing).update(_TIMING_SIZES)
    return SimpleNamespace(
        name=identity.NAME,
        uuid=identity.uuid_of(card.physical(device)),
        total_memory=identity.MEMORY_BYTES,
        major=9,
        minor=0,
        gcnArchName=identity.NAME,
        multi_processor_count=identity.MULTIPROCESSORS,
        L2_cache_size=256 << 10,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=identity.SHARED_BYTES_PER_BLOCK,
        shared_memory_per_multiprocessor=228 << 10,
        clock_rate=identity.CLOCK_KHZ,
        memory_clock_rate=identity.CLOCK_KHZ,
        memory_bus_width=5120,
        is_integrated=0,
        is_multi_gpu_board=0,
        pci_domain_id=0,
        pci_bus_id=card.physical(device) + 1,
        pci_device_id=0,
    )


def _set_device(device: int) -> None:
    torch.cuda._lazy_init()
    card.set_device(device)


def _exchange_device(device: int) -> int:
    if device < 0:
        return -1
    before = card.current_device()
    _set_device(device)
    return before


def _maybe_exchange_device(device: int) -> int:
    """Dynamo has a handler for each of the two, so they cannot be one function."""
    return _exchange_device(device)


def _sleep(cycles: int) -> None:
    card.spend(cycles)


def _do_nothing(*arguments: Any) -> None:
    pass


def before_import(cuda: ModuleType) -> None:
    vars(_C).update(
        _cudart=SimpleNamespace(
            cudaMemGetInfo=lambda device: _C._accelerator_getMemoryInfo(device)
        ),
        _nvtx=SimpleNamespace(**dict.fromkeys(_NVTX_CALLS, _do_nothing)),
        _cuda_init=_initialize,
        _cuda_isInBadFork=lambda: card.in_bad_fork(),
        _cuda_getDeviceCount=lambda: card.count(),
        _cuda_getArchFlags=lambda: "sm_90",
        _cuda_getDevice=lambda: card.current_device(),
        _cuda_setDevice=_set_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=_maybe_exchange_device,
        _cuda_canDeviceAccessPeer=lambda device, peer: False,
        _cuda_synchronize=lambda: _C._accelerator_synchronizeDevice(card.current_device()),
        _cuda_sleep=_sleep,
        _cuda_get_sync_debug_mode=lambda: card.sync_debug_mode(),
        _cuda_set_sync_debug_mode=lambda mode: card.set_sync_debug_mode(mode),
        _cuda_emptyCache=lambda: _C._accelerator_emptyCache(),
        _cuda_memoryStats=lambda device: _C._accelerator_getDeviceStats(device),
        _cuda_resetPeakMemoryStats=lambda device: _C._accelerator_resetPeakStats(device),
        _cuda_resetAccumulatedMemoryStats=lambda at: _C._accelerator_resetAccumulatedStats(at),
        _cuda_getMemoryFraction=lambda device: card.memory_fraction(device),
        _cuda_setMemoryFraction=lambda fraction, device: card.set_memory_fraction(fraction, device),
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_clearCublasWorkspaces=_do_nothing,
        _cuda_ipc_collect=_do_nothing,
        _host_emptyCache=_do_nothing,
        **streams.BINDINGS,
        **graphs.BINDINGS,
    )


def after_import(cuda: ModuleType) -> None:
    uuids = [f"GPU-{identity.uuid_of(index)}" for index in range(identity.COUNT)]
    vars(cuda).update(
        _get_device_properties=_properties,
        # `device_count` asks NVML, and so does not initialise CUDA.
        _raw_device_count_nvml=lambda: identity.COUNT,
        _raw_device_uuid_nvml=lambda: uuids,
    )
