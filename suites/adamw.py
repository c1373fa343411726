from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw as functional_adamw

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import Function, baselines
from kernelgauge.suites._promises import ALWAYS

SKIPPED_STEPS = (1, 4)
GROUP = 32


def torch_adamw(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    betas: tuple[float, float],
    **options: Any,
) -> None:
    """PyTorch's fused kernel, or its plain loop where the state is wider than the parameters."""
    fused = params[0].dtype == exp_avgs[0].dtype
    functional_adamw(
        params, grads if fused else [grad.float() for grad in grads], exp_avgs, exp_avg_sqs, [],
        steps, fused=fused, foreach=False, capturable=not fused, amsgrad=False, maximize=False,
        beta1=betas[0], beta2=betas[1],
        lr=options["lr"], eps=options["eps"], weight_decay=options["weight_decay"],
    )  # fmt: skip


def foreach_step(
    tensors: list[list[Tensor]], lr: float, betas: tuple[float, float], eps: float, decay: float
) -> None:
    """For `torch.compile`, which captures nothing of PyTorch's fused kernel."""
    params, grads, exp_avgs, exp_avg_sqs, steps = tensors
    grads = [grad.float() for grad in grads]
    torch._foreach_add_(steps, 1)
    torch._foreach_lerp_(exp_avgs, grads, 1 - betas[0])
    torch._foreach_lerp_(exp_avg_sqs, torch._foreach_mul(grads, grads), 1 - betas[1])
    first, second = ([1 - beta**step for step in steps] for beta in betas)
    roots = torch._foreach_add(torch._foreach_sqrt(torch._foreach_div(exp_avg_sqs, second)), eps)
    updates = torch._foreach_div(torch._foreach_div(exp_avgs, first), roots)
    decayed = torch._foreach_mul([param.float() for param in params], 1 - lr * decay)
    torch._foreach_copy_(params, torch._foreach_sub(decayed, updates, alpha=lr))


def in_groups(step: Function) -> Function:
    """One graph for a thousand tensors would take many minutes to compile."""

    def run(lr: float, betas: tuple[float, float], eps: float, **inputs: Any) -> None:
        lists = [inputs[name] for name in ("params", "grads", "exp_avgs", "exp_avg_sqs", "steps")]
        for at in range(0, len(lists[0]), GROUP):
            group = [one[at : at + GROUP] for one in lists]
            step(tensors=group, lr=lr, betas=betas, eps=eps, decay=inputs["weight_decay"])

    return run


@kg.op(
    kernel=kernels.adamw,
    reference=reference.adamw,
    params={
        "tensors": kg.size(0, 3),
        "rows": kg.size(0, 70),
        "cols": kg.size(1, 130),
        "rule": ["pytorch", "huggingface"],
        "bias_correction": [True, False],
        "lr": [1e-3, 0.1],
        "betas": [(0.9, 0.999), (0.0, 0.95)],
        "eps": [1e-8, 1e-3],
        "weight_decay": [0.1, 0.0],
        "on_device": [False, True],
    },
    # More tensors than one program of the step counter takes.
    cases=[{"tensors": 33, "rows": 1, "cols": 1, "dtype": "float32"}],
    mutates=["params", "exp_avgs", "exp_avg_sqs", "steps"],
    steps=10,
    workloads=[
        # The matrices and biases of BERT large, and of one layer of Llama 3 8B, by total size.
        {"tensors": 288, "rows": 2048, "cols": 1024, "dtype": "float32"},
        {"tensors": 8, "rows": 14336, "cols": 4096, "dtype": "bfloat16"},
        # Rank-16 LoRA adapters: here the host's work counts most.
        {"tensors": 1000, "rows": 16, "cols": 4096, "dtype": "float32"},
    ],
    guarantees=ALWAYS,
    baselines={
        "torch": torch_adamw,
        "torch.compile": in_groups(baselines(foreach_step)["torch.compile"]),
    },
)
def adamw(
    make: kg.Make, tensors: int, rows: int, cols: int, on_device: bool, **options: Any
) -> dict[str, Any]:
    shapes = [(rows,) if at % 2 else (rows, cols) for at in range(tensors)]

    def state(*shape: int, value: float = 0.0) -> Tensor:
        return torch.full(shape, value, dtype=torch.float32, device=make.device)

    if on_device:
        options["lr"] = state(value=options["lr"])
        options["skip"] = state(value=make.step in SKIPPED_STEPS)
        options["grad_scale"] = state(value=128.0)
    return {
        "params": [make.tensor(*shape) for shape in shapes],
        "grads": [make.tensor(*shape) for shape in shapes],
        "exp_avgs": [state(*shape) for shape in shapes],
        "exp_avg_sqs": [state(*shape) for shape in shapes],
        "steps": [state() for _ in shapes],
        **options,
    }
