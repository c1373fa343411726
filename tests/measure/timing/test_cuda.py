from statistics import median

import pytest
import torch
from triton.testing import do_bench

from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.cuda import CudaClock
from kernelgauge.measure.timing.measure import SIDE_STREAM, measure_on_device
from kernelgauge.measure.timing.roofline import Work
from kernelgauge.measure.timing.stopping import Rule

pytestmark = pytest.mark.gpu


def measured(trial):
    return measure_on_device({"k": trial}, CudaClock(), Rule(), lambda graph: True)["k"]


@pytest.mark.real_card
def test_a_long_kernel_agrees_with_do_bench():
    x = torch.randn(1 << 27, device="cuda")
    result = measured(TimedCall(x.sin))
    assert (result.flags, result.graphed, result.peak_memory) == ((), False, x.nbytes)
    expected = do_bench(x.sin, return_mode="median") / 1e3
    assert median(result.seconds) == pytest.approx(expected, rel=0.1)


@pytest.mark.real_card
def test_preparation_is_not_timed():
    x, small = torch.randn(1 << 28, device="cuda"), torch.randn(1 << 20, device="cuda")
    assert median(measured(TimedCall(small.sin, x.cos_)).seconds) < do_bench(x.cos_) / 1e3 / 5


def test_a_short_backward_pass_is_captured_and_replays():
    x = torch.randn(256, device="cuda")
    held = {}

    def forward():
        held["x"] = x.detach().requires_grad_()
        held["y"] = held["x"].sin().sum()

    trial = TimedCall(lambda: torch.autograd.grad(held["y"], held["x"])[0], forward)
    graph = CudaClock().capture(trial)
    x.normal_()
    graph.prepare()
    torch.testing.assert_close(graph.run(), x.cos())


def test_a_host_sync_is_seen():
    x, clock = torch.randn(256, device="cuda"), CudaClock()
    assert clock.waits_for_device(TimedCall(lambda: x.sum().item()))
    assert not clock.waits_for_device(TimedCall(x.sum))


@pytest.mark.real_card
def test_a_side_stream_is_flagged():
    x, stream = torch.randn(1 << 28, device="cuda"), torch.cuda.Stream()

    def hidden():
        with torch.cuda.stream(stream):
            x.cos_()

    assert SIDE_STREAM in measured(TimedCall(hidden)).flags


@pytest.mark.real_card
def test_a_copy_runs_near_the_roofline():
    x = torch.randn(1 << 27, device="cuda")
    roof, work = CudaClock().roofline(), Work(2 * x.nbytes, 0, 0)
    seconds = median(measured(TimedCall(x.clone)).seconds)
    assert 0.7 < roof.share(work, "float32", seconds) < 1.2
    assert not roof.is_impossible(work, seconds)
