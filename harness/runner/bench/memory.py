"""Keep a workload that was sized for a GPU from exhausting the host's memory."""

import contextlib
import resource
from pathlib import Path

from kernelgauge.analyze.plan import DryRunPlan
from kernelgauge.analyze.trace import Tracer
from kernelgauge.generate.copies import tensors
from kernelgauge.model.errors import Unsupported

_GROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.current"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.usage_in_bytes"),
)
# The rest is for the other workers, and for whatever else the machine is doing.
_OUR_SHARE = 0.5
# A container counts its page cache as used, though it gives that back when asked.
_LEAST_FREE_SHARE = 0.5


def _kilobytes(file: str, field: str) -> int:
    lines = Path(file).read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def memory_budget() -> int:
    """The bytes that one worker may add to what it holds, within a container's limit too."""
    available = _kilobytes("/proc/meminfo", "MemAvailable")
    for files in _GROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
            limit, used = (int(Path(file).read_text()) for file in files)
            available = min(available, max(limit - used, int(_LEAST_FREE_SHARE * limit)))
    return int(_OUR_SHARE * available)


def cap_memory() -> None:
    """From now on, an allocation beyond the budget raises rather than invites the OOM killer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY:
        held = _kilobytes("/proc/self/status", "VmData")
        resource.setrlimit(resource.RLIMIT_DATA, (held + memory_budget(), hard))


def input_bytes(plan: DryRunPlan) -> int | None:
    """Found without allocating them. None if the builder needs values."""
    with contextlib.suppress(Unsupported), Tracer(plan).dry_run() as passes:
        return sum(one.numel() * one.element_size() for one in tensors(passes.inputs).values())
    return None
