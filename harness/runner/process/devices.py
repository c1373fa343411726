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


def arch_of(device: str) -> str:
    """The instruction set of the GPU in use, such as "sm_90". Empty on a CPU."""
    if device != "cuda":
        return ""
    import torch

    card = torch.cuda.get_device_properties(0)
    return (
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    )
