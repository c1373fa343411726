import torch
from torch import Tensor

import kernelgauge as kg

KINDS = ["none", "trailing", "scattered"]


def padding_mask(make: kg.Make, kind: str, batch: int, length: int) -> Tensor | None:
    """True at padding. A sequence may be all padding, or have none."""
    if kind == "none":
        return None
    if kind == "scattered":
        return make.integers(batch, length, low=0, high=2).bool()
    lengths = make.integers(batch, 1, low=0, high=length + 1)
    return torch.arange(length, device=lengths.device) >= lengths
