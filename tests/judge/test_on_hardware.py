"""A result from a GPU has no exact run. Here a CPU stands in for the GPU."""

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, search

import kernelgauge as kg
from kernelgauge.runner.check import cases
from kernelgauge.runner.trial import emulated_twin, kernel_run
from kernelgauge.runner.trial.platform import Platform


class Card(Platform):
    is_hardware = True


@pytest.fixture(autouse=True)
def on_a_card(monkeypatch, in_tmp):
    monkeypatch.setattr(cases, "Platform", Card)


@triton.jit
def softplus_kernel(x_ptr, out_ptr, n, scale, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n)
    tl.store(out_ptr + at, tl.log(1 + tl.exp(x)) * scale, at < n)


def softplus(scale):
    """`log(1 + y)` loses digits that the reference's `log1p` keeps."""

    def kernel(x):
        out = torch.empty_like(x)
        softplus_kernel[(1,)](x, out, len(x), scale, 64)
        return out

    def build(make, n):
        return {"x": make.tensor(n, low=-6, high=-4, contiguous=True)}

    return declare(kernel, torch.nn.functional.softplus, build, params={"n": kg.size(1, 64)})


def test_the_emulator_says_what_rounding_to_expect(monkeypatch):
    assert search(softplus(1.0)).status == "passed"
    monkeypatch.setattr(emulated_twin, "_MOST_ELEMENTS", -1)
    assert search(softplus(1.0)).status == "failed"


def test_a_fault_that_the_emulator_shares_gets_its_diagnosis():
    [failure] = search(softplus(1.01)).failures
    assert failure.finding.cause == "logic"
    assert "The emulator fails this case too" in failure.finding.message
    assert "softplus_kernel" in failure.finding.message


def test_a_fault_of_the_gpu_alone_is_not_excused(monkeypatch):
    class Faulty(kernel_run.Side):
        def call(self, inputs, step):
            outputs = super().call(inputs, step)
            outputs.values["result"] *= 1.001
            return outputs

    monkeypatch.setattr(kernel_run, "Side", Faulty)
    [failure] = search(softplus(1.0)).failures
    assert "The emulator passes this case" in failure.finding.message
