"""The one table of GPUs: those that can be faked, compiled for and aimed at by the search."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgauge.model.errors import UsageError

DEFAULT_GPU = "h100"


@dataclass(frozen=True)
class GridLimits:
    platform: str
    programs: tuple[int, int, int]  # along each axis


CUDA_GRID = GridLimits("CUDA", (2**31 - 1, 65535, 65535))  # on every architecture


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
    bandwidth: float  # bytes a second, from the data sheet
    tensor_flops: float  # a second, in dense products of 16-bit operands, from the data sheet
    amd_arch: str | None = None  # AMD's name for its instruction set
    warp_size: int = 32
    threads_per_multiprocessor: int = 2048
    is_default: bool = True  # an op that names no `gpus` is compiled for it

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor

    @property
    def arch(self) -> str:
        """The name of its instruction set, such as "sm_90"."""
        return self.amd_arch or f"sm_{self.capability}"

    @property
    def is_amd(self) -> bool:
        return self.amd_arch is not None

    @property
    def has_tma(self) -> bool:
        """Without TMA, Triton lowers tensor descriptors to pointers."""
        return not self.is_amd and self.major >= 9

    @property
    def issue_rate(self) -> float:
        """The most instructions a second, counting each thread's: 128 a cycle on an SM."""
        lanes = 64 if self.is_amd else 128
        return lanes * self.multiprocessors * self.clock_khz * 1e3

    def grid_limits(self, warps: int) -> GridLimits:
        """For programs of that many warps. HIP counts the threads along an axis in 32 bits."""
        if not self.is_amd:
            return CUDA_GRID
        return GridLimits("HIP", ((2**32 - 1) // (warps * self.warp_size), 65536, 65536))


GPUS = {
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
        bandwidth=2039e9,
        tensor_flops=312e12,
    ),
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
        bandwidth=3352e9,
        tensor_flops=989.5e12,
    ),
    "b200": Gpu(
        name="NVIDIA B200",
        major=10,
        minor=0,
        multiprocessors=148,
        memory=180 << 30,
        l2_cache=126 << 20,
        shared_per_block=227 << 10,
        shared_per_multiprocessor=228 << 10,
        clock_khz=1_965_000,
        memory_clock_khz=3_996_000,
        memory_bus_bits=7680,
        bandwidth=8000e9,
        tensor_flops=2250e12,
    ),
    "l40s": Gpu(
        name="NVIDIA L40S",
        major=8,
        minor=9,
        multiprocessors=142,
        memory=48 << 30,
        l2_cache=96 << 20,
        shared_per_block=99 << 10,
        shared_per_multiprocessor=100 << 10,
        clock_khz=2_520_000,
        memory_clock_khz=9_001_000,
        memory_bus_bits=384,
        bandwidth=864e9,
        tensor_flops=362e12,
        threads_per_multiprocessor=1536,
        is_default=False,
    ),
    "rtx4090": Gpu(
        name="NVIDIA GeForce RTX 4090",
        major=8,
        minor=9,
        multiprocessors=128,
        memory=24 << 30,
        l2_cache=72 << 20,
        shared_per_block=99 << 10,
        shared_per_multiprocessor=100 << 10,
        clock_khz=2_520_000,
        memory_clock_khz=10_501_000,
        memory_bus_bits=384,
        bandwidth=1008e9,
        tensor_flops=330e12,
        threads_per_multiprocessor=1536,
        is_default=False,
    ),
    "mi300x": Gpu(
        name="AMD Instinct MI300X",
        major=9,
        minor=4,
        multiprocessors=304,
        memory=192 << 30,
        l2_cache=4 << 20,
        shared_per_block=64 << 10,
        shared_per_multiprocessor=64 << 10,
        clock_khz=2_100_000,
        memory_clock_khz=1_300_000,
        memory_bus_bits=8192,
        bandwidth=5300e9,
        tensor_flops=1307e12,
        amd_arch="gfx942",
        warp_size=64,
    ),
}

MULTIPROCESSOR_COUNTS = tuple(GPUS[key].multiprocessors for key in ("a100", "h100", "b200"))
"""Those that every search aims at, beside those of the op's `gpus`.

A change here changes the cases of every seed.
"""

TARGETS: dict[str, str] = {}
"""The architectures that `bench` can compile for, each with the first GPU that has it."""
for _key, _gpu in GPUS.items():
    TARGETS.setdefault(_gpu.arch, _key)
DEFAULT_TARGETS = tuple(arch for arch, key in TARGETS.items() if GPUS[key].is_default)

TENSOR_MEMORY_COLUMNS = 512

PROGRAMS_PER_MULTIPROCESSOR = 32  # at most

# The same on every GPU above.
THREADS_PER_BLOCK = 1024
REGISTERS_PER_MULTIPROCESSOR = 65536
STATIC_SHARED_PER_BLOCK = 48 << 10


def find_gpu(name: str) -> Gpu:
    if str(name).lower() not in GPUS:
        raise UsageError(f"unknown GPU {name!r}: choose one of {', '.join(GPUS)}")
    return GPUS[name.lower()]


def name_of(gpu: Gpu) -> str:
    """Its key in the table."""
    return next(name for name, known in GPUS.items() if known == gpu)


def targets_of(gpus: Sequence[str], asked: Sequence[str] = DEFAULT_TARGETS) -> dict[str, str]:
    """The architectures to compile an op with those `gpus` for, each with its card."""
    if not gpus:
        return {arch: TARGETS[arch] for arch in asked}
    own = {GPUS[name].arch: name for name in reversed(gpus)}
    return {
        arch: own[arch]
        for arch in TARGETS
        if arch in own and (arch in asked or asked == DEFAULT_TARGETS)
    }


def most_like(arch: str) -> str:
    """The card to emulate beside a real one: of its maker and generation, and the nearest."""
    if arch.startswith("gfx"):
        return TARGETS.get(arch) or next(name for name, gpu in GPUS.items() if gpu.is_amd)
    capability = int(arch.removeprefix("sm_")) if arch.startswith("sm_") else 0
    kin = [name for name, gpu in GPUS.items() if not gpu.is_amd and gpu.major == capability // 10]
    return min(kin, key=lambda name: abs(GPUS[name].capability - capability), default=DEFAULT_GPU)


def has_another_maker(gpus: Sequence[str], than: str) -> bool:
    """Libraries ask at import whether they run on ROCm, so one import cannot serve both makers."""
    return any(find_gpu(name).is_amd != find_gpu(than).is_amd for name in gpus)


def default_among(gpus: Sequence[str]) -> str:
    """The card that a CPU passes for, where one must do for an op with those `gpus`."""
    return DEFAULT_GPU if DEFAULT_GPU in gpus or not gpus else gpus[0]
