"""Integers, fp8 and packed codes are exact wherever rounding cannot decide them."""

import runpy

import pytest
import torch
import triton
import triton.language as tl
from checking import cli, declare, load, search, write_ops

import kernelgauge as kg
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.runs import NoExactRun

pytestmark = pytest.mark.usefixtures("in_tmp")

BF16 = torch.bfloat16


def refuse(*_):
    raise NoExactRun("the test forbids it")


@pytest.fixture(params=["with an exact run", "with none"])
def either_way(request, monkeypatch):
    monkeypatch.setattr("kernelgauge.check.failures.shrink._MOST_TRIALS", 0)
    if request.param == "with none":
        monkeypatch.setattr(ExactRuns, "first", refuse)


def blocks(make, n):
    return {"x": make.tensor(n, 32)}


def largest(x):
    return x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6)


def power_of_two(x, steps):
    return (largest(x).log2().floor() - steps).exp2()


def half_away(y):
    return (y.abs() + 0.5).floor() * y.sign()


def int4(x, zero=8):
    return ((x.float() / (largest(x) / 7)).round() + zero).to(torch.uint8)


def int4_by_reciprocal(x):
    return (x.float() * (7 / largest(x))).round().add(8).to(torch.uint8)


def pack(codes):
    return codes[:, 0::2] | codes[:, 1::2] << 4


def int8(x, rounding=torch.round):
    return rounding(x.float() / power_of_two(x, 5)).to(torch.int8)


def fp8(x, nudge=1.0):
    return (x.float() / power_of_two(x, 7) * nudge).to(torch.float8_e4m3fn)


def e8m0(x, rounding=torch.floor):
    return rounding(largest(x).log2()).exp2().to(torch.float8_e8m0fnu)


QUANTISERS = {
    "a zero point that is off by one": (int4, int4_by_reciprocal, lambda x: int4(x, 7)),
    "a low nibble that is off by one": (
        lambda x: pack(int4(x)),
        lambda x: pack(int4_by_reciprocal(x)),
        lambda x: pack(int4(x)) - 1,
    ),
    "ties that round away from zero": (int8, int8, lambda x: int8(x, half_away)),
    "fp8 ties that round up": (fp8, fp8, lambda x: fp8(x, 1 + 2.0**-14)),
    "a scale that is rounded up": (e8m0, e8m0, lambda x: e8m0(x, torch.ceil)),
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_wrong_quantiser_fails_and_its_twin_passes(name):
    reference, right, wrong = (lambda x, f=function: f(x) for function in QUANTISERS[name])
    assert search(declare(right, reference, blocks), BF16, examples=40).status == "passed"
    assert search(declare(wrong, reference, blocks), BF16, examples=40).status == "failed"


def test_floats_that_come_from_codes_are_as_sharp_as_any():
    def fake_quantised(x, factor=1.0):
        return ((int4(x).float() - 8) * largest(x) * (factor / 7)).to(x.dtype)

    inputs = {"x": torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(BF16)}
    with pytest.raises(AssertionError, match="in float64"):
        kg.assert_matches(lambda x: fake_quantised(x, 1.0001), lambda x: fake_quantised(x), inputs)


def test_a_term_that_float64_absorbs_is_no_fault_of_logic():
    x = torch.tensor([-50.0, 0.5, 2.0])
    kg.assert_matches(lambda x: (1 + x.exp()).log(), lambda x: x.exp().log1p(), {"x": x})


FLOAT4_OP = """
from kernelgauge.generate.float4 import packed

@kg.op(
    kernel=lambda x: packed(x.float().unflatten(-1, (-1, 2)){}),
    reference=lambda x: packed(x.float().unflatten(-1, (-1, 2))),
    params={{"n": kg.size(1, 4)}},
    dtypes=["bfloat16"],
)
def quantise(make, n):
    return {{"x": make.tensor(n, 16, low=-6, high=6)}}
"""


def test_a_float4_result_is_judged_by_its_numbers(in_tmp):
    file = write_ops(in_tmp / "float4_op.py", FLOAT4_OP.format(".flip(-1)"))
    code, output = cli("repro", search(load(file), BF16).failures[0].bundle, "--export", "s.py")
    assert (code, "in the same way" in output) == (1, True)
    with pytest.raises((AssertionError, SystemExit)):
        runpy.run_path("s.py", run_name="__main__")
    write_ops(file, FLOAT4_OP.format(""))
    runpy.run_path("s.py", run_name="__main__")
    assert cli("check", file, "--examples", 10)[0] == 0


@triton.jit
def _by_reciprocal_of_448(x_ptr, out_ptr):
    x = tl.load(x_ptr + tl.arange(0, 8))
    tl.store(out_ptr + tl.arange(0, 8), x / (tl.max(x) * (1.0 / 448)))


@pytest.mark.parametrize("step", [3.0, 5.0, 7.0, 11.0, 13.0])
def test_a_tie_may_go_either_way_after_a_rounded_constant(step):
    def kernel(x):
        _by_reciprocal_of_448[(1,)](x, out := torch.empty_like(x, dtype=torch.float8_e4m3fn))
        return out

    x = torch.tensor([448.0, 152.0, 168.0, 76.0, 1.0, 2.0, 3.0, 4.0]) * step
    kg.assert_matches(kernel, lambda x: (x / (x.max() / 448)).to(torch.float8_e4m3fn), {"x": x})


def test_only_an_exact_run_excuses_codes_where_the_reference_overflows(monkeypatch):
    def quantised(x, nan_code):
        scaled = (x * x).float() / largest(x * x) * 100
        return scaled.nan_to_num(nan_code).round().to(torch.int8)

    x = torch.linspace(1, 20, 64).reshape(2, 32).half()
    x[1] *= 20
    op = declare(
        lambda x: quantised(x, -100), lambda x: quantised(x, 0), lambda make: {"x": x}, params={}
    )
    assert search(op, torch.float16, examples=1).status == "passed"
    monkeypatch.setattr(ExactRuns, "first", refuse)
    assert search(op, torch.float16, examples=1).status == "failed"
