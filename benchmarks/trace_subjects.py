"""The training runs that trace_runs.py traces. Each prints one line of JSON at its end.

python benchmarks/trace_subjects.py llama|small STEPS
"""

import json
import sys
from pathlib import Path

import torch

import kernelgauge as kg
from kernelgauge import kernels


def resident_kib() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4


def llama(steps: int) -> dict[str, object]:
    from llama_model import batch, plain_llama, with_liger

    model = with_liger(plain_llama())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for step in range(steps):
        loss = model(**batch(step)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
    return {"losses": losses}


def small(steps: int) -> dict[str, object]:
    """One tiny call a step, forward and backward: the watching is at its largest share."""
    torch.manual_seed(0)
    weight = torch.randn(8, 32, device="cuda", requires_grad=True)
    total, memory = 0.0, {}
    for step in range(1, steps + 1):
        scores = torch.nn.functional.dropout(weight, 0.1)
        loss = kernels.softmax(scores).square().sum()
        weight.data -= 0.1 * torch.autograd.grad(loss, weight)[0]
        total += loss.item()
        if step in (steps // 10, steps):
            memory[step] = resident_kib()
    return {"losses": [total.hex()], "memory": memory}


if __name__ == "__main__":
    with kg.emulate():
        print(json.dumps({"llama": llama, "small": small}[sys.argv[1]](int(sys.argv[2]))))
