import pytest
import torch
import triton
import triton.language as tl
from locations import FAULTS
from scaling import build, declare, scale

from kernelgauge.measure.costs import check_workloads
from kernelgauge.model.findings import Kind
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover

FAULT = FAULTS / "int32_offset_overflow.py"
HUGE = {"rows": 1 << 20, "cols": 4096}


@triton.jit
def _copy_int32(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at))


@triton.autotune([triton.Config({"ROWS": 64}), triton.Config({"ROWS": 1})], key=[])
@triton.jit
def _rows_on_y(out_ptr, ROWS: tl.constexpr):
    tl.store(out_ptr + tl.program_id(1) * ROWS + tl.arange(0, ROWS), 0.0)


def check(op):
    return check_workloads(op, op.dtypes[:1])


def test_an_int32_offset_is_found_at_the_workload_that_overflows_it():
    broken, fixed = map(load, discover([str(FAULT)]))
    (finding,), unchecked = check(broken)
    assert (finding.kind, finding.source.file, unchecked) == (Kind.OVERFLOW, str(FAULT), [])
    assert "rows=655360" in finding.message
    assert check(fixed) == ([], [])


def test_the_backward_pass_is_rehearsed_too():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return scale(x, weight)

        @staticmethod
        def backward(ctx, upstream):
            grad = torch.empty_like(upstream)
            _copy_int32[(len(grad),)](upstream, grad, grad.shape[1], BLOCK=grad.shape[1])
            return grad, None

    def with_grad(make, rows, cols):
        return {"x": make.tensor(rows, cols, grad=True), "weight": make.tensor(cols)}

    (finding,), _ = check(declare(lambda x, weight: Scale.apply(x, weight), with_grad, HUGE))
    assert finding.kind == Kind.OVERFLOW
    assert "_copy_int32" in finding.message


def test_a_grid_limit_is_found_in_any_autotune_config():
    def kernel(x, weight):
        _rows_on_y[lambda meta: (1, len(x) // meta["ROWS"])](x.new_empty(len(x)))

    assert check(declare(kernel, workload={"rows": 32768, "cols": 1})) == ([], [])
    (finding,), _ = check(declare(kernel, workload={"rows": 65536, "cols": 1}))
    assert finding.kind == Kind.GRID_LIMIT


def swallowing(x, weight):
    try:
        x.max().item()
    except Exception:
        return x
    return scale(x, weight)


def normalised(make, rows, cols):
    inputs = build(make, rows, cols)
    return {**inputs, "x": inputs["x"] / inputs["x"].max().item()}


@pytest.mark.parametrize(
    ("kernel", "builder"),
    [
        (lambda x, weight: scale(x / x.max().item(), weight), build),
        (swallowing, build),
        (scale, normalised),
    ],
    ids=["wrapper", "wrapper that swallows the error", "builder"],
)
def test_needing_values_is_unchecked_and_never_a_pass(kernel, builder):
    findings, (reason,) = check(declare(kernel, builder, HUGE))
    assert findings == []
    assert "needs values" in reason
