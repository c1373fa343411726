import functools

import pytest
import torch
import triton
import triton.language as tl
from scaling import COLS, TENSOR, build, by_metric, plan_for, scale

from kernelgauge.measure.costs.traffic import measure_traffic

WEIGHT = COLS * 4


def costs(kernel, builder=build, phase="forward", **options):
    return by_metric(plan_for(kernel, builder, **options).guessing(measure_traffic).figures, phase)


def test_a_fused_kernel_moves_the_least_and_a_shared_weight_counts_once():
    found = costs(scale)
    assert found["launches"].parts == {"scale_kernel": 1}
    assert found["bytes_read"].value == found["bytes_read"].least == TENSOR + WEIGHT
    assert found["bytes_written"].value == found["bytes_written"].least == TENSOR
    assert found["bytes_requested"].value == 3 * TENSOR
    assert found["flops"].value == TENSOR // 4
    assert found["peak_allocation"].value == TENSOR
    assert found["host_syncs"].value == found["float64"].value == 0


@pytest.mark.parametrize(
    ("prepare", "culprit", "read", "written"),
    [
        (lambda x: x.clone(), "aten.clone", TENSOR, TENSOR),
        (lambda x: x.t().contiguous().view_as(x), "aten.clone", TENSOR, TENSOR),
        (lambda x: x + 0, "aten.add", TENSOR, TENSOR),
        (lambda x: x.half(), "aten._to_copy", TENSOR, TENSOR // 2),
        (lambda x: torch.empty_like(x).copy_(x), "aten.copy_", TENSOR, TENSOR),
        (lambda x: torch.cat(x.chunk(2)), "aten.cat", TENSOR, TENSOR),
        (lambda x: torch.zeros_like(x), "aten.zeros_like", None, TENSOR),
    ],
)
def test_the_wrappers_own_ops_are_counted(prepare, culprit, read, written):
    found = costs(lambda x, weight: scale(prepare(x), weight))
    assert found["launches"].parts == {"scale_kernel": 1, culprit: 1}
    assert found["bytes_read"].parts.get(culprit) == read
    assert found["bytes_written"].parts[culprit] == written
    assert "test_traffic.py:" in found["launches"].detail


def test_views_and_calls_that_copy_nothing_are_free():
    found = costs(lambda x, weight: scale(x.contiguous().float().view(x.shape)[:], weight.detach()))
    assert found["launches"].value == 1


def test_a_freed_temporary_does_not_add_to_the_peak():
    def chain(x, weight):
        for _ in range(5):
            x = scale(x, weight)
        return x

    assert costs(chain)["peak_allocation"].value == 2 * TENSOR


def test_a_gather_reads_only_what_it_selects():
    def picking(make, rows, cols):
        return {**build(make, rows, cols), "picks": make.integers(16, low=0, high=rows)}

    found = costs(lambda x, weight, picks: scale(x[picks], weight), picking)
    assert found["bytes_read"].parts["aten.index"] == 16 * (WEIGHT + 8)
    assert found["host_syncs"].value == 0


def test_work_that_a_wrapper_caches_is_not_counted():
    @functools.cache
    def ones():
        return torch.ones(COLS, device="cuda")

    assert costs(lambda x, weight: scale(x, ones()))["launches"].value == 1


def test_the_body_of_a_custom_op_is_seen():
    @torch.library.custom_op("traffic_test::scale", mutates_args=())
    def custom(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return scale(x.clone(), weight)

    custom.register_fake(lambda x, weight: torch.empty_like(x))
    assert costs(custom)["launches"].parts == {"scale_kernel": 1, "aten.clone": 1}


def test_an_update_in_place_is_a_result():
    found = costs(lambda x, weight: scale(x, weight, out=x) is None or None, mutates=["x"])
    assert found["bytes_written"].least == TENSOR
    assert found["peak_allocation"].value == 0


def test_the_backward_pass_is_counted_apart():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return scale(x, weight)

        @staticmethod
        def backward(ctx, upstream):
            return scale(upstream.clone(), *ctx.saved_tensors), None

    def with_grad(make, rows, cols):
        return {"x": make.tensor(rows, cols, grad=True), "weight": make.tensor(cols)}

    def kernel(x, weight):
        return Scale.apply(x, weight)

    assert costs(kernel, with_grad)["launches"].value == 1
    backward = costs(kernel, with_grad, "backward")
    assert backward["launches"].parts == {"scale_kernel": 1, "aten.clone": 1}
    assert backward["bytes_read"].least == TENSOR + WEIGHT
    assert backward["bytes_written"].value == 2 * backward["bytes_written"].least


def test_float64_in_the_wrapper_is_counted():
    found = costs(lambda x, weight: scale(x, weight.double().float()))
    assert found["float64"].parts == {"aten._to_copy": 1}


def refuse_nan(x, lengths):
    if x.isnan().any():
        raise ValueError("NaN")


def require_positive(x, lengths):
    if not x.abs().max() > 0:
        raise ValueError("all zero")


@pytest.mark.parametrize(
    "ask",
    [
        lambda x, lengths: x.max().item(),
        lambda x, lengths: 1 / float(x[0, 0]),
        lambda x, lengths: x[0].tolist(),
        lambda x, lengths: x[0].cpu().sum().item(),
        lambda x, lengths: x[0].cpu().numpy(),
        lambda x, lengths: x[0].nonzero(),
        lambda x, lengths: x[x[:, 0] > 0],
        lambda x, lengths: torch.equal(x, x + 1),
        lambda x, lengths: torch.cuda.synchronize(),
        lambda x, lengths: torch.cuda.current_stream().synchronize(),
        lambda x, lengths: torch.tensor([1.0], device=x.device),
        lambda x, lengths: int(lengths.max()),
        lambda x, lengths: lengths.tolist(),
        refuse_nan,
        require_positive,
    ],
)
def test_each_way_of_waiting_for_the_gpu_is_one_sync(ask):
    def with_lengths(make, rows, cols):
        return {**build(make, rows, cols), "lengths": make.offsets(4, rows)}

    def kernel(x, weight, lengths):
        ask(x, lengths)
        return scale(x, weight)

    found = costs(kernel, with_lengths)
    assert found["host_syncs"].value == 1
    assert "test_traffic.py:" in found["host_syncs"].detail
    assert found["launches"].parts["scale_kernel"] == 1


def test_made_up_values_make_every_figure_an_estimate():
    found = costs(lambda x, weight: (x.max().item(), scale(x, weight)))
    assert all(figure.estimate for figure in found.values())
    assert not costs(scale)["launches"].estimate


def test_a_tensor_on_the_host_is_read_with_no_sync():
    def with_step(make, rows, cols):
        return {**build(make, rows, cols), "step": torch.tensor(3.0)}

    found = costs(lambda x, weight, step: ((step + 1).item(), scale(x, weight)), with_step)
    assert (found["host_syncs"].value, found["launches"].value) == (0, 1)


@triton.jit
def _ragged(x_ptr, out_ptr, PERIOD: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, BLOCK)
    live = tl.arange(0, BLOCK) < tl.where(tl.program_id(0) % PERIOD == 0, 1024, 1)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=live), mask=live)


@pytest.mark.parametrize("block", [1024, 8192])
@pytest.mark.parametrize("period", [1, 2, 3, 5, 8])
def test_an_estimate_lies_within_its_error(period, block):
    def wrapper(x, weight):
        _ragged[(len(x),)](x, torch.empty_like(x), period, block)

    figure = by_metric(measure_traffic(plan_for(wrapper)).figures)["bytes_requested"]
    full = len(range(0, 4096, period))
    assert abs(figure.value - 8 * (1024 * full + 4096 - full)) <= figure.error
    assert (figure.error == 0) == (period == 1)
