"""vLLM's top-p mask: keep the likeliest tokens, until their probabilities add up to p."""

import torch
from stand_ins import load

import kernelgauge as kg

sampler = load("vllm.v1.sample.ops.topk_topp_triton")


def reference(logits, p):
    probabilities, order = logits.softmax(-1).sort(-1, descending=True)
    beyond = probabilities.cumsum(-1) - probabilities >= p[:, None]
    return logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)


@kg.op(
    kernel=lambda logits, p: sampler.apply_top_k_top_p_triton(logits, None, p),
    reference=reference,
    clobbers=["logits"],
    known=[
        kg.known("the kernel reads a scratch row back with no barrier", kind="race"),
        kg.known("from 0.23.0 on, the cut can be a few tokens off", "mismatch", output="result"),
    ],
    params={"batch": kg.size(1, 4), "vocabulary": [1024, 32768]},
    dtypes=["float32"],
    workloads=[{"batch": 4, "vocabulary": 32768}],
    headroom=1,
    gpus=["h100"],
)
def top_p(make, batch, vocabulary):
    # Normal logits have no ties, between which either side would be free to choose.
    return {"logits": 3 * torch.randn(batch, vocabulary), "p": torch.full((batch,), 0.9)}
