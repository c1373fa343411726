"""The gradient of a logistic loss, whose probability is rounded before the label is subtracted."""

import torch
import triton
import triton.language as tl

import kernelgauge as kg


@triton.jit
def _gradient_kernel(logit_ptr, label_ptr, out_ptr, count, PROBABILITY: tl.constexpr):
    at = tl.arange(0, 512)
    inside = at < count
    logit = tl.load(logit_ptr + at, inside, 0.0).to(tl.float32)
    probability = tl.sigmoid(logit).to(PROBABILITY)  # the guilty line
    label = tl.load(label_ptr + at, inside, 0).to(tl.float32)
    tl.store(out_ptr + at, probability.to(tl.float32) - label, inside)


def gradient(logits, labels, probability):
    out = torch.empty_like(logits)
    _gradient_kernel[(1,)](logits, labels, out, len(logits), probability)
    return out


def batch(make, count):
    logits = make.tensor(count, low=-7, high=7, contiguous=True)
    return {"logits": logits, "labels": make.integers(count, low=0, high=2)}


OPTIONS = dict(
    reference=lambda logits, labels: (logits.float().sigmoid() - labels).to(logits.dtype),
    params={"count": kg.size(32, 512)},
    dtypes=["bfloat16"],
)
kg.op(name="broken", kernel=lambda **x: gradient(**x, probability=tl.bfloat16), **OPTIONS)(batch)
kg.op(name="fixed", kernel=lambda **x: gradient(**x, probability=tl.float32), **OPTIONS)(batch)
