from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kernelgauge as kg
from kernelgauge import kernels, reference
from kernelgauge.suites._baselines import baselines
from kernelgauge.suites._promises import IN_A_MODEL


def over_ranks(function: Any) -> Any:
    """`function` run for each of `ranks` shares of the experts, so that every part is judged."""

    def parts(gate_up: Tensor, down: Tensor, ranks: int, probe: bool, **rest: Any) -> Any:
        if ranks == 1:
            return function(gate_up=gate_up, down=down, **rest)
        held = len(down) // ranks
        shares = [slice(first, first + held) for first in range(0, len(down), held)]
        return torch.stack(
            [
                function(gate_up=gate_up[s], down=down[s], first_expert=s.start, **rest)
                for s in shares
            ]
        )

    return parts


def fusion_probe(make: kg.Make, tokens: int, experts: int) -> dict[str, Tensor]:
    """The up projection is 2 ** 17, beyond float16, and a small gate brings it back in range.

    So the result is finite only if SwiGLU is applied before the projection is ever stored.
    """
    like: dict[str, Any] = {"dtype": make.dtype, "device": make.device}
    return {
        "x": torch.full((tokens, 1), 2.0**8, **like),
        "router_logits": make.tensor(tokens, experts),
        "gate_up": torch.tensor([[2.0**-14], [2.0**9]], **like).repeat(experts, 1, 1),
        "down": torch.ones(experts, 1, 1, **like),
    }


def fused_path_ran(inputs: Mapping[str, Any], result: Tensor) -> None:
    assert not inputs["probe"] or result.isfinite().all(), "the projection went through memory"


def reference_moe(fused: bool, **inputs: Any) -> Tensor:
    return reference.moe(**inputs)


def torch_moe(
    x: Tensor, router_logits: Tensor, gate_up: Tensor, down: Tensor, top_k: int, **_: Any
) -> Tensor:
    logits, choices = router_logits.sort(descending=True, stable=True)
    experts, order = choices[:, :top_k].flatten().sort(stable=True)
    held = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(experts, held, right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // top_k], gate_up.mT, offs=ends).chunk(2, -1)
    y = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
    gates = logits[:, :top_k].float().softmax(-1)
    return (y[order.argsort()].unflatten(0, gates.shape) * gates[..., None]).sum(1).to(x.dtype)


def sizes(
    tokens: int, held: int, top_k: int, hidden: int, intermediate: int, **rest: Any
) -> dict[str, Any]:
    named = {
        "tokens": tokens,
        "held": held,
        "top_k": top_k,
        "hidden": hidden,
        "intermediate": intermediate,
    }
    return {**named, "ranks": 1, "routing": "free", "normalize": True, "fused": True, **rest}


@kg.op(
    kernel=over_ranks(kernels.moe),
    reference=over_ranks(reference_moe),
    params={
        "tokens": kg.size(0, 150),
        "held": kg.size(1, 3),
        "ranks": [1, 2, 4],
        "top_k": kg.size(1, 4),
        "hidden": kg.size(1, 70),
        "intermediate": kg.size(1, 70),
        "routing": ["free", "same experts"],
        "normalize": [True, False],
        "fused": [True, False],
    },
    where=lambda held, ranks, top_k, **_: top_k <= held * ranks,
    cases=[
        # Pairs for two sorting programs and two bands of tiles; several tiles across, each way.
        sizes(700, 3, 3, 8, 130),
        sizes(6, 2, 2, 2100, 8),
        sizes(6, 2, 2, 24, 270),
        # Rows that descriptors can read: several tiles each way, then more tiles than programs.
        *(sizes(150, 2, 2, 264, 136, fused=on, dtype="bfloat16") for on in (True, False)),
        sizes(140, 140, 4, 8, 8, dtype="float16"),
        sizes(3, 32, 2, 2, 2, dtype="float32"),  # as many experts as a tile of them holds
        *(sizes(3, 2, 2, 1, 1, ranks=n, routing="probe", dtype="float16") for n in (1, 2, 4)),
    ],
    properties=fused_path_ran,
    workloads=[
        sizes(32768, 128, 8, 2048, 768, dtype="bfloat16"),  # Qwen3 30B-A3B
        sizes(8192, 8, 2, 4096, 14336, dtype="bfloat16"),  # Mixtral 8x7B
    ],
    # Tile numbers come from the loaded offsets, and a dry run cannot bound their int32 products
    # once a tensor has over 2 ** 31 elements.
    headroom=2,
    guarantees=IN_A_MODEL,
    baselines=baselines(torch_moe),
)
def moe(
    make: kg.Make, tokens: int, held: int, ranks: int, hidden: int, intermediate: int,
    routing: str, **options: Any,
) -> dict[str, Any]:  # fmt: skip
    experts = held * ranks
    options |= {"ranks": ranks, "probe": routing == "probe"}
    if options["probe"]:
        return fusion_probe(make, tokens, experts) | options
    # The logits are an input, so both sides rank the very same numbers, and ties are exact.
    logits = make.tensor(1 if routing == "same experts" else tokens, experts, grad=True)
    return {
        "x": make.tensor(tokens, hidden, grad=True),
        "router_logits": logits.expand(tokens, experts),
        "gate_up": make.tensor(experts, 2 * intermediate, hidden, grad=True),
        "down": make.tensor(experts, hidden, intermediate, grad=True),
        **options,
    }
