"""Which device ops run on. Only the functions import torch, so a parent need not."""

from kernelgauge.model.errors import UsageError


def resolve_device(device: str | None) -> str:
    """Either "cpu" or "cuda"."""
    if device not in (None, "auto", "cpu", "cuda"):
        raise UsageError(f"--device must be auto, cpu or cuda, not {device}")
    if device == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        why = "torch finds no GPU" if torch.version.cuda else "this torch is built without CUDA"
        raise UsageError(f"--device cuda: no GPU is available ({why}). --device cpu emulates one")
    return "cpu"


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
