"""A capture that fails leaves torch as it was."""

import pytest
import torch
from card_jobs import double, search_on_card
from checking import declare

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.cuda import CudaClock

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_tmp")]


def reads_a_value(x):
    x.sum().item()


def swallows_the_error(x):
    with pytest.raises(RuntimeError):
        x.sum().item()


def raises_on_another_stream(x):
    x.sin()
    torch.cuda.set_stream(torch.cuda.Stream())
    raise ValueError("its own error")


def assert_usable(home):
    assert torch.cuda.current_stream() == home and not torch.cuda.is_current_stream_capturing()
    torch.cuda.empty_cache()
    assert torch.randn(4, device="cuda").isfinite().all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (reads_a_value, "when stream is capturing"),
        (swallows_the_error, "previous error during capture"),
        (raises_on_another_stream, "its own error"),
    ],
)
def test_a_failed_capture_raises_its_first_error_and_leaves_no_trace(body, message):
    x, home = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with pytest.raises((RuntimeError, ValueError), match=message), bridge.capturing(graph, pool):
        body(x)
    assert_usable(home)


@pytest.mark.stand_in
def test_the_pool_of_a_failed_capture_is_released(monkeypatch):
    calls, pool = [], torch.cuda.graph_pool_handle()
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, lambda *given: calls.append(given), raising=False)
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError), bridge.capturing(torch.cuda.CUDAGraph(), pool):
        reads_a_value(x)
    assert calls == [(0, pool)] * 2


def test_the_clock_goes_on_after_a_failed_capture():
    x, home = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    assert CudaClock().capture(TimedCall(lambda: reads_a_value(x))) is None
    assert_usable(home)


def test_the_probe_of_a_kernel_that_cannot_be_captured_spoils_nothing():
    def kernel(x):
        reads_a_value(x)
        return x * 2

    def builder(make, n):
        return {"x": torch.randn(n)}

    home = torch.cuda.current_stream()
    op = declare(kernel, double, builder, params={"n": kg.size(1, 8)})
    result = search_on_card(op, probes=True)
    assert result.status == "passed" and result.guarantees["cuda_graph"] is False
    assert_usable(home)
