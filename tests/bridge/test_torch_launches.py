"""A Triton launch by which torch implements an operator is no launch of the op's."""

import pytest
import torch
import triton
from card_jobs import CARD, search_on_card
from checking import declare

import kernelgauge as kg
from kernelgauge import bridge
from kernelgauge.bridge.modes.skipping import skipping_launches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_tmp")]

kernels = pytest.importorskip("torch._native.ops.bmm_outer_product.triton_kernels")
operators = pytest.importorskip("torch._native.ops.bmm_outer_product.triton_impl")


def bmm(a, b):
    """What a CUDA build of torch makes of `torch.bmm`."""
    return operators._bmm_outer_product_impl(a, b) if a.shape[2] == 1 else torch.bmm(a, b)


def factors():
    column = torch.arange(4.0, device=CARD)
    return column.reshape(1, 4, 1), column.reshape(1, 1, 4)


MODES = {
    "native": lambda: bridge.session(CARD),
    "skipped": lambda: skipping_launches(CARD, "h100", bridge.Tuning(), 0),
    "stubbed": lambda: bridge.stubbed(device=CARD),
    "emulated": lambda: bridge.session("cpu"),
}


@pytest.mark.parametrize("name", MODES)
def test_it_runs_in_every_mode_and_is_not_recorded(name):
    a, b = factors()
    with MODES[name]() as mode:
        product = bmm(a, b)
        assert bridge.launch_mode.current() is mode
    assert torch.equal(product, a * b) and not getattr(mode, "launches", None)


def test_it_keeps_its_own_autotuner(monkeypatch):
    timed = []

    def do_bench(call, quantiles):
        timed.append(call)
        return [1.0] * 3

    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    tuned = triton.autotune(configs, [], do_bench=do_bench)(kernels._bmm_outer_product_kernel)
    monkeypatch.setattr(kernels, "_bmm_outer_product_kernel", tuned)
    with bridge.session(CARD) as session:
        bmm(*factors())
    assert len(timed) == 2 and not session.launches


def test_the_same_kernel_is_recorded_when_it_is_called_directly():
    with bridge.session(CARD) as session:
        kernels.bmm_outer_product(*factors())
    assert [launch.kernel for launch in session.launches] == ["_bmm_outer_product_kernel"]


def test_an_op_in_plain_torch_is_no_fallback():
    def builder(make, k):
        return {"a": make.tensor(1, 4, k), "b": make.tensor(1, k, 4)}

    def reference(a, b):
        return (a[..., None] * b[:, None]).sum(2)

    op = declare(bmm, reference, builder, params={"k": kg.size(1, 4)}, cases=[{"k": 1}, {"k": 2}])
    assert search_on_card(op, examples=1).status == "passed"
