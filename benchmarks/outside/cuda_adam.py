"""DeepSpeed's FusedAdam, from its own binding and with the flags of its builder."""

import torch
from source_packages import source_package
from torch.utils.cpp_extension import load

import kernelgauge as kg

CSRC = source_package("deepspeed-0.20.4") / "csrc"
CHUNK = 2048 * 32  # as FusedAdam has it
LR, BETA1, BETA2, EPS, DECAY = 1e-2, 0.9, 0.999, 1e-8, 0.1

extension = load(
    "fused_adam",
    [str(CSRC / "adam/fused_adam_frontend.cpp"), str(CSRC / "adam/multi_tensor_adam.cu")],
    extra_include_paths=[str(CSRC / "includes"), str(CSRC / "adam")],
    extra_cuda_cflags=["--use_fast_math"],
)


def fused_adam(grads, params, means, squares, step, decoupled):
    overflow = torch.zeros(1, dtype=torch.int32, device=params[0].device)
    lists = [grads, params, means, squares]
    extension.multi_tensor_adam(
        CHUNK, overflow, lists, LR, BETA1, BETA2, EPS, step, int(decoupled), 1, DECAY
    )


def adam(grads, params, means, squares, step, decoupled):
    for grad, param, mean, square in zip(grads, params, means, squares, strict=True):
        gradient = grad.float() if decoupled else grad.float() + DECAY * param.float()
        new_mean = BETA1 * mean.float() + (1 - BETA1) * gradient
        new_square = BETA2 * square.float() + (1 - BETA2) * gradient.square()
        update = new_mean / (1 - BETA1**step) / ((new_square / (1 - BETA2**step)).sqrt() + EPS)
        if decoupled:
            update = update + DECAY * param.float()
        param.copy_(param.float() - LR * update)
        mean.copy_(new_mean)
        square.copy_(new_square)


@kg.op(
    kernel=fused_adam,
    reference=adam,
    params={"first": kg.size(1, 3000), "last": kg.size(0, 300), "decoupled": [True, False]},
    mutates=["params", "means", "squares"],
    steps=3,
)
def deepspeed_fused_adam(make, first, last, decoupled):
    def tensors(**bounds):
        return [make.tensor(size, contiguous=True, **bounds) for size in (first, last)]

    return {
        "grads": tensors(),
        "params": tensors(),
        "means": tensors(),
        "squares": tensors(low=0),
        "step": make.step,
        "decoupled": decoupled,
    }
