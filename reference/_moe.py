import torch
from torch import Tensor

from kernelgauge.reference._swiglu import swiglu


def moe(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    top_k: int,
    normalize: bool = True,
    first_expert: int | None = None,
) -> Tensor:
    """The gated sum of each token's `top_k` experts, of those held from `first_expert` on."""
    choices = router_logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    chosen = torch.zeros_like(router_logits, dtype=torch.bool).scatter(-1, choices, True)
    logits = router_logits.float()
    gates = (logits.masked_fill(~chosen, -torch.inf) if normalize else logits).softmax(-1)

    out = torch.zeros_like(x, dtype=gates.dtype)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True), first_expert or 0):
        mine = chosen[..., expert]
        y = swiglu(*(x[mine] @ first.T).tensor_split(2, -1)) @ second.T
        out[mine] += gates[..., expert, None][mine] * y
    return out.to(x.dtype)
