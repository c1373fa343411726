"""Keep a workload that was sized for a GPU from exhausting a machine's memory."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from kernelgauge.model.errors import is_out_of_memory
from kernelgauge.workers import device_lock
from kernelgauge.workers.devices import card_bytes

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


def spare_on_card(device: torch.device) -> int:
    """The bytes that other processes leave to this one, while no worker runs a large workload."""
    try:
        with device_lock.shared(device):
            free, _ = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return 0  # There is no room for a context.
    return free + torch.cuda.memory_reserved(device)


def _cap_at(extra: int) -> tuple[int, int]:
    """Return the limits that held before."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = _kilobytes("/proc/self/status", "VmData") + extra
    if soft == resource.RLIM_INFINITY or wanted < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
    return soft, hard


def cap_memory() -> None:
    """From now on, an allocation beyond the budget raises rather than invites the OOM killer."""
    _cap_at(memory_budget())


@contextlib.contextmanager
def capped(extra: int, device: torch.device) -> Iterator[None]:
    """Inside, an allocation raises if it would add more than `extra` bytes on the device."""
    if device.type == "cuda":
        share = (torch.cuda.memory_reserved() + extra) / card_bytes()
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    else:
        before = _cap_at(extra)
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()
        else:
            resource.setrlimit(resource.RLIMIT_DATA, before)
