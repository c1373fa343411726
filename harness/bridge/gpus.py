"""The GPUs that can be impersonated."""

from dataclasses import dataclass

from kernelgauge.model.errors import UsageError

DEFAULT_GPU = "h100"


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int
    multiprocessors: int
    memory: int  # sizes are in bytes
    l2_cache: int
    shared_per_block: int  # with the opt-in, which Triton always takes
    shared_per_multiprocessor: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


GPUS = {
    "h100": Gpu(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        multiprocessors=132,
        memory=80 << 30,
        l2_cache=50 << 20,
        shared_per_block=227 << 10,
        shared_per_multiprocessor=228 << 10,
        clock_khz=1_980_000,
        memory_clock_khz=2_619_000,
        memory_bus_bits=5120,
    ),
    "a100": Gpu(
        name="NVIDIA A100-SXM4-80GB",
        major=8,
        minor=0,
        multiprocessors=108,
        memory=80 << 30,
        l2_cache=40 << 20,
        shared_per_block=163 << 10,
        shared_per_multiprocessor=164 << 10,
        clock_khz=1_410_000,
        memory_clock_khz=1_593_000,
        memory_bus_bits=5120,
    ),
}

# The same on every GPU above.
WARP_SIZE = 32
THREADS_PER_BLOCK = 1024
THREADS_PER_MULTIPROCESSOR = 2048
REGISTERS_PER_MULTIPROCESSOR = 65536
STATIC_SHARED_PER_BLOCK = 48 << 10


def find_gpu(name: str) -> Gpu:
    try:
        return GPUS[name.lower()]
    except (KeyError, AttributeError):
        raise UsageError(f"unknown GPU {name!r}: choose one of {', '.join(GPUS)}") from None
