"""Every run of a trial uses the autotune configs that its platform carries."""

import pytest
import torch
import triton
import triton.language as tl

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.run import run_trial
from kernelgauge.trial.second_opinion import second_opinion


@triton.jit
def _double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, mask=at < n), mask=at < n)


_tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], key=[])(_double)


def double(x):
    out = torch.empty_like(x)
    _tuned[(1,)](x, out, len(x))
    return out


def carrying_the_second_config(how, device):
    if how == "pinned":
        pick = bridge.Pick(_double.fn, {}, _tuned.configs[1])
        return Platform(torch.device(device), pinned=[pick])
    with bridge.session(device, tuning=bridge.Tuning(pick=1)) as session:
        double(torch.ones(8, device="cuda"))
    return Platform(torch.device(device), inherited=session.tuner.cache)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("how", ["pinned", "inherited"])
def test_no_run_falls_back_to_the_first_config(how, device):
    blocks = []

    def kernel(x):
        out = double(x)
        blocks.append(_tuned.best_config.kwargs["BLOCK"])
        return out

    op = kg.op(
        name="double",
        kernel=kernel,
        reference=lambda x: 2 * x,
        params={"n": kg.size(1, 16)},
        dtypes=["float32"],
        must_launch=True,
    )(lambda make, n: {"x": make.tensor(n)})
    platform = carrying_the_second_config(how, device)
    with platform.host(op):
        sample = build_sample(op, Case({"n": 8}, torch.float32), platform.device)
        trial = run_trial(op, sample, platform)
        fresh_run(op, sample, platform)
        if platform.is_hardware:
            assert not second_opinion(op, sample, platform, trial.reference.elements).findings
        else:
            kernel(sample.steps[0]["x"])  # A reference's launches run in this mode.
            with kg.emulate():
                kernel(torch.ones(8, device="cuda"))
    assert not trial.findings
    assert len(blocks) >= 6
    assert set(blocks) == {32}
