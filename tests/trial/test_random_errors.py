"""A right kernel with a random error, in one output and under one condition, never exits 0."""

import random
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl
from checking import search

import kernelgauge as kg

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]

BLOCKS = (32, 64, 128)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WORKLOAD = {"rows": 6000, "cols": 3000}
ERRORS = {
    "zeros": torch.zeros_like,
    "larger": lambda values: values + (values * 0.1 if values.is_floating_point() else 1),
    "last element": lambda values: torch.cat([values[..., :-1], values[..., -1:] * 2 + 3], -1),
    "negated": torch.neg,
}
OUTPUTS = ("product", "count", "x.grad", "gain.grad")
CONDITIONS = ("dtype", "config", "size range", "workload", "workload and config")


@triton.autotune([triton.Config({"BLOCK": block}) for block in BLOCKS], key=[])
@triton.jit
def _times(x_ptr, gain_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * cols + col
    x = tl.load(x_ptr + at, mask=col < cols).to(tl.float32)
    tl.store(out_ptr + at, x * tl.load(gain_ptr + col, mask=col < cols), mask=col < cols)


def times(x, gain):
    out, (rows, cols) = x.new_empty(x.shape), x.shape

    def grid(meta):
        return rows, triton.cdiv(cols, meta["BLOCK"])

    _times[grid](x.contiguous(), gain.contiguous(), out, cols)
    return out


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, spoil):
        ctx.save_for_backward(x, gain)
        ctx.spoil = spoil
        return spoil("product", times(x, gain), x), spoil("count", (x > 0).sum(0), x)

    @staticmethod
    def backward(ctx, upstream, _):
        x, gain = ctx.saved_tensors
        of_x, of_gain = times(upstream, gain), (upstream.float() * x.float()).sum(0).to(x.dtype)
        return ctx.spoil("x.grad", of_x, x), ctx.spoil("gain.grad", of_gain, x), None


def reference(x, gain):
    return (x.float() * gain.float()).to(x.dtype), (x > 0).sum(0)


@dataclass
class Fault:
    output: str
    error: str
    condition: str
    dtype: torch.dtype
    block: int
    axis: int
    least: int  # of the size range, which is too narrow for chance to find

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        output, condition = OUTPUTS[seed % len(OUTPUTS)], CONDITIONS[seed % len(CONDITIONS)]
        axis = rng.randrange(2)
        least = 2 ** rng.randrange(1, (5, 8)[axis]) + 1
        choices = (rng.choice(DTYPES), rng.choice(BLOCKS), axis, least)
        return cls(output, rng.choice(list(ERRORS)), condition, *choices)

    def applies(self, x):
        has_config = _times.best_config.kwargs["BLOCK"] == self.block
        at_workload = x.shape[self.axis] == list(WORKLOAD.values())[self.axis]
        return {
            "dtype": x.dtype == self.dtype,
            "config": has_config,
            "size range": self.least <= x.shape[self.axis] <= self.least + 1,
            "workload": at_workload,
            "workload and config": at_workload and has_config,
        }[self.condition]

    def __call__(self, output, values, x):
        return ERRORS[self.error](values) if output == self.output and self.applies(x) else values


def declared(spoil):
    @kg.op(
        kernel=lambda x, gain: Gain.apply(x, gain, spoil),
        reference=reference,
        params={"rows": kg.size(1, 20), "cols": kg.size(1, 200)},
        workloads=[WORKLOAD],
    )
    def op(make, rows, cols):
        bounds = {"low": -100, "high": 100, "grad": True}
        return {"x": make.tensor(rows, cols, **bounds), "gain": make.tensor(cols, **bounds)}

    return op


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.long
def test_the_kernel_passes_with_no_error(dtype):
    result = search(declared(lambda output, values, x: values), dtype, examples=None, probes=False)
    assert (result.status, len(result.workloads.sliced)) == ("passed", 1), result


@pytest.mark.parametrize("seed", range(len(OUTPUTS) * len(CONDITIONS)))
@pytest.mark.long
def test_no_error_exits_0(seed):
    fault = Fault.drawn(seed)
    examples = 3 if "workload" in fault.condition else None  # the small cases cannot show those
    result = search(declared(fault), fault.dtype, examples=examples, seed=seed, probes=False)
    assert result.status == "failed", fault
