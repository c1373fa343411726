"""vLLM's SiLU and product, quantised to fp8 in groups, for each expert's first tokens."""

import torch
import torch.nn.functional as F
from stand_ins import load

import kernelgauge as kg

moe = load("vllm.model_executor.layers.fused_moe.batched_deep_gemm_moe")
GROUP = 128


def reference(y, tokens_per_expert):
    gate, up = y.float().chunk(2, -1)
    groups = (F.silu(gate) * up).unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / 448
    values = (groups / scales[..., None]).clamp(-448, 448)
    return values.flatten(-2).to(torch.float8_e4m3fn), scales


def filled_rows(result, inputs):
    tokens = int(inputs["tokens_per_expert"][0])
    return [tensor[:, :tokens] for tensor in result]


@kg.op(
    kernel=moe.silu_mul_fp8_quant_deep_gemm,
    reference=reference,
    select=filled_rows,
    params={
        "experts": kg.size(1, 3),
        "room": kg.size(1, 8),
        "tokens": kg.size(1, 8),
        "hidden": kg.size(GROUP, 2 * GROUP, multiple_of=GROUP),
    },
    dtypes=["bfloat16"],
    workloads=[{"experts": 256, "room": 2048, "tokens": 128, "hidden": 7168}],
    headroom=1,
    gpus=["h100"],
)
def silu_mul_quant(make, experts, room, tokens, hidden):
    return {
        "y": make.tensor(experts, room, 2 * hidden, low=-8, high=8, contiguous=True),
        "tokens_per_expert": torch.tensor([min(tokens, room)] * experts, dtype=torch.int32),
    }
