from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    rule: str = "pytorch",
    bias_correction: bool = True,
    skip: Tensor | None = None,
    grad_scale: Tensor | None = None,
) -> None:
    """One AdamW step in place, by PyTorch's rule or by Hugging Face's."""
    if skip is not None and skip.item():
        return
    beta1, beta2 = betas
    for param, grad, m, v, step in zip(params, grads, exp_avgs, exp_avg_sqs, steps, strict=True):
        grad = grad.float() if grad_scale is None else grad.float() / grad_scale
        step += 1
        m.copy_(beta1 * m + (1 - beta1) * grad)
        v.copy_(beta2 * v + (1 - beta2) * grad * grad)
        first, second = (1 - beta ** step.double() if bias_correction else 1.0 for beta in betas)
        decay = 1 - lr * weight_decay
        if rule == "pytorch":
            param.copy_(param.float() * decay - lr * (m / first) / ((v / second).sqrt() + eps))
        else:
            param.copy_((param.float() - lr * second**0.5 / first * m / (v.sqrt() + eps)) * decay)
