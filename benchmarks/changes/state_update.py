"""One decoding step of Mamba's selective scan, as vLLM has it."""

import torch
import torch.nn.functional as F
from stand_ins import load

import kernelgauge as kg

OPS = "vllm.model_executor.layers.mamba.ops"
mamba = load(f"{OPS}.mamba_ssm", f"{OPS}.triton_helpers")
HEAD, STATE, GROUPS = 64, 128, 8


def kernel(**inputs):
    out = torch.empty_like(inputs["x"])
    mamba.selective_state_update(**inputs, dt_softplus=True, out=out, is_blackwell=True)
    return out


def reference(state, x, dt, A, B, C, D, dt_bias):
    B, C = (v.float().repeat_interleave(x.shape[1] // GROUPS, 1)[:, :, None] for v in (B, C))
    step = F.softplus(dt.float() + dt_bias.float())[..., None]
    state.copy_(state * (step * A).exp() + step * B * x.float()[..., None])
    return ((state * C).sum(-1) + x.float() * D.float()).to(x.dtype)


@kg.op(
    kernel=kernel,
    reference=reference,
    mutates=["state"],
    params={"batch": kg.size(1, 2), "heads": kg.size(GROUPS, 2 * GROUPS, multiple_of=GROUPS)},
    dtypes=["bfloat16"],
    workloads=[{"batch": 32, "heads": 128}],
    headroom=1,
    gpus=["b200"],
)
def state_update(make, batch, heads):
    def tensor(*shape, high=4, dtype=None):
        return make.tensor(*shape, low=-4, high=high, dtype=dtype, contiguous=True)

    return {
        "state": tensor(batch, heads, HEAD, STATE, dtype=torch.float32),
        "x": tensor(batch, heads, HEAD),
        "dt": tensor(batch, heads, HEAD),
        "A": tensor(heads, HEAD, STATE, high=0, dtype=torch.float32),
        "B": tensor(batch, GROUPS, STATE),
        "C": tensor(batch, GROUPS, STATE),
        "D": tensor(heads, HEAD),
        "dt_bias": tensor(heads, HEAD),
    }
