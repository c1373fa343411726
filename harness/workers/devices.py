"""Which device ops run on. Only the functions import torch, so a parent need not."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

from kernelgauge.model.errors import UsageError

# On ROCm the first outranks the second.
_VISIBLE: Final = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_DRIVER_FILES: Final = ("nvidia[0-9]*", "kfd")
_BYTES_PER_WORKER: Final = 4 << 30  # a CUDA context, and small cases with the judge's copies


def _why_no_gpu() -> str:
    import torch

    if torch.version.cuda or torch.version.hip:
        return "torch finds no GPU"
    return "this torch is built without CUDA"


def require_device_name(device: str | None) -> None:
    if device not in (None, "auto", "cpu", "cuda"):
        raise UsageError(f"--device must be auto, cpu or cuda, not {device}")


def resolve_device(device: str | None) -> str:
    """Either "cpu" or "cuda"."""
    require_device_name(device)
    if device == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        why = _why_no_gpu()
        raise UsageError(f"--device cuda: no GPU is available ({why}). --device cpu emulates one")
    return "cpu"


def _has_card() -> bool:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if "GPU " in subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=10):
            return True
    return any(any(Path("/dev").glob(pattern)) for pattern in _DRIVER_FILES)


def fallback_warning(device: str | None) -> str:
    """What to say if `auto` means the emulator on a machine with a card that is not hidden."""
    is_hidden = any(os.environ.get(name) in ("", "-1") for name in _VISIBLE)
    if device not in (None, "auto") or is_hidden or count_gpus() or not _has_card():
        return ""
    return (
        f"this machine has a GPU that torch cannot use ({_why_no_gpu()}), so kernels run in the "
        "emulator. Install a torch that suits the driver, or pass --device cpu"
    )


def seeing_cards(
    environment: Mapping[str, str], first: int, count: int, cards: int
) -> dict[str, str]:
    """The environment of a worker that sees `count` of the `cards`, from the `first` on."""
    if not count:
        return {**environment, **dict.fromkeys(_VISIBLE, "")}
    if not cards:  # The caller does not spread its workers.
        return dict(environment)
    preset = {name: environment[name] for name in _VISIBLE if environment.get(name)}
    seeing = dict(environment)
    for name, text in (preset or {_VISIBLE[1]: ",".join(map(str, range(cards)))}).items():
        ids = text.split(",")[:cards]
        seeing[name] = ",".join(ids[(first + at) % len(ids)] for at in range(min(count, len(ids))))
    return seeing


def hide_cards() -> None:
    """A process that has already used CUDA keeps its GPUs, but those that it starts see none."""
    os.environ.update(dict.fromkeys(_VISIBLE, ""))


@contextlib.contextmanager
def visible_cards_restored() -> Iterator[None]:
    """Undo `hide_cards` on leaving, for the processes that are started later."""
    before = {name: os.environ[name] for name in _VISIBLE if name in os.environ}
    try:
        yield
    finally:
        for name in _VISIBLE:
            os.environ.pop(name, None)
        os.environ.update(before)


def card_bytes() -> int:
    import torch

    return int(torch.cuda.get_device_properties().total_memory)


def workers_per_card() -> int:
    """A check spends its time on the host, compiling, so several can share a card."""
    return max(card_bytes() // _BYTES_PER_WORKER, 1)


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def arch_of(device: str) -> str:
    """The instruction set of the GPU in use, such as "sm_90". Empty on a CPU."""
    if device != "cuda":
        return ""
    import torch

    card = torch.cuda.get_device_properties(0)
    return (
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    )
