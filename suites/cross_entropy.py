from typing import Any

import torch
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


def liger_cross_entropy(liger: Any, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return liger.liger_cross_entropy(logits, target, **options).float()


def with_stray_targets(logits: Tensor, target: Tensor, ignore_index: int, **options: Any) -> Tensor:
    """Where torch raises for a target out of range, the kernel gives NaN in that row."""
    stray = (target != ignore_index) & ((target < 0) | (target >= logits.shape[-1]))
    loss = reference.cross_entropy(
        logits, target.masked_fill(stray, ignore_index), ignore_index=ignore_index, **options
    )
    if options["reduction"] != "none":
        return loss
    spoiled = logits.masked_fill(~stray[:, None], 0).float().sum(-1) * torch.where(
        stray, torch.nan, 0
    )
    return loss + spoiled


def case(rows: int, classes: int, label_smoothing: float, minus_inf: bool) -> dict[str, Any]:
    return {
        "rows": rows,
        "classes": classes,
        "reduction": "none",
        "label_smoothing": label_smoothing,
        "ignore_index": -100,
        "minus_inf": minus_inf,
    }


@kg.op(
    kernel=kernels.cross_entropy,
    reference=with_stray_targets,
    params={
        "rows": kg.size(0, 70),
        "classes": kg.size(1, 1100),
        "reduction": ["mean", "sum", "none"],
        "label_smoothing": [0.0, 0.1, 1.0],
        "ignore_index": [-100, 0],
        "minus_inf": [False, True],
    },
    cases=[case(5, 4097, 0.1, False), case(3, 50257, 0.0, True), case(2, 151936, 0.1, False)],
    workloads=[
        {"rows": 8192, "classes": 128256, "dtype": "bfloat16"},  # Llama 3
        # Gemma 3: more elements than an int32 offset reaches.
        {"rows": 10240, "classes": 262144, "label_smoothing": 0.1, "dtype": "bfloat16"},
    ],
    dry_runs=[{"rows": 2**31 + 64, "classes": 1}],
    guarantees=IN_A_MODEL,
    baselines=baselines(reference.cross_entropy, liger_cross_entropy),
)
def cross_entropy(
    make: kg.Make, rows: int, classes: int, ignore_index: int, minus_inf: bool, **options: Any
) -> dict[str, Any]:
    logits = make.tensor(rows, classes)
    target = make.integers(rows, low=0, high=classes)
    if minus_inf:
        # Every class before the target is ruled out, so a row may begin with chunks of -inf.
        before = torch.arange(classes, device=make.device) < target[:, None]
        logits = logits.masked_fill(before, -torch.inf)
    lot = make.integers(rows, low=0, high=64)
    if options["reduction"] == "none":  # a NaN would leave a sum nothing to compare
        target = target.masked_fill(lot == 31, -1).masked_fill(lot == 32, classes)
    return {
        "logits": logits.requires_grad_(),
        "target": target.masked_fill(lot == 63, ignore_index),
        "ignore_index": ignore_index,
        **options,
    }
