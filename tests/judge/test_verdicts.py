"""Correct arithmetic in another order passes; a small fault in the same arithmetic does not."""

import math

import pytest
import torch
import torch.nn.functional as F
from checking import declare, kinds, search
from twins import LOG2E, Flash, spelled_out, two_pass_norm, widened

import kernelgauge as kg
from kernelgauge.judge.diagnosis.explain import locate

ROWS = {"rows": kg.size(0, 6), "cols": kg.size(1, 200)}


def rows_of(make, rows, cols):
    return {"x": make.tensor(rows, cols, grad=True)}


def base_two_softmax(x):
    weights = (x * LOG2E - (x * LOG2E).amax(-1, keepdim=True).detach()).exp2()
    return weights / weights.sum(-1, keepdim=True)


TWINS = {
    "layer_norm": (two_pass_norm, lambda x: F.layer_norm(x, x.shape[-1:])),
    "softmax": (base_two_softmax, lambda x: x.softmax(-1)),
    "log_softmax": (lambda x: x - x.logsumexp(-1, keepdim=True), lambda x: x.log_softmax(-1)),
    "gelu": (lambda x: x * (1 + torch.erf(x * 0.5**0.5)) / 2, F.gelu),
    "cumsum": (lambda x: x @ torch.ones(x.shape[1], x.shape[1]).triu(), lambda x: x.cumsum(-1)),
}


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 6e-2)])
def test_rounding_passes_and_a_small_bias_fails(name, dtype, error, in_tmp):
    ours, theirs = TWINS[name]
    right = declare(widened(ours), widened(theirs), rows_of, params=ROWS)
    wrong = declare(widened(lambda x: ours(x) * (1 + error)), widened(theirs), rows_of, params=ROWS)
    assert search(right, dtype).status == "passed"
    assert search(wrong, dtype).status == "failed"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "reference",
    [
        widened(spelled_out),
        lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None])[0],
    ],
)
def test_flash_attention_passes_unless_its_row_sum_is_off(reference, dtype, in_tmp):
    def build(make, m, n):
        return {
            name: make.tensor(rows, 16, grad=True)
            for name, rows in zip("qkv", (m, n, n), strict=True)
        }

    def flash(share):
        params = {"m": kg.size(1, 8), "n": kg.size(1, 40)}
        return declare(lambda q, k, v: Flash.apply(q, k, v, share), reference, build, params=params)

    assert search(flash(1.0), dtype, examples=40).status == "passed"
    assert kinds(search(flash(0.95), dtype)) == ["gradient"]


def test_a_rounding_boundary_may_go_either_way_but_no_other_value(in_tmp):
    def reference(x):
        return (x / (x.abs().max().clamp(min=1e-6) / 127)).round().to(torch.int8)

    def quantise(x, rounding=torch.round):
        return rounding(x * (127 / x.abs().max().clamp(min=1e-6))).to(torch.int8)

    sizes = {"n": kg.size(1, 500)}
    assert search(declare(quantise, reference, params=sizes), torch.bfloat16).status == "passed"
    truncating = declare(lambda x: quantise(x, torch.trunc), reference, params=sizes)
    assert search(truncating).status == "failed"


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        (math.nan, math.nan, True),
        (math.inf, math.inf, True),
        (math.inf, 65504.0, True),
        (-math.inf, 65504.0, False),
        (math.inf, 6e4, False),
        (math.nan, 1.0, False),
        (1.0, math.nan, False),
        (math.nan, math.inf, False),
        (-math.inf, math.inf, False),
        (1e-6, 0.0, False),
    ],
)
def test_values_that_are_not_finite(actual, expected, passes):
    def judge():
        x = torch.tensor([expected, 1.0], dtype=torch.float16)
        kg.assert_matches(lambda x: x.new_tensor([actual, 1.0]), lambda x: x.clone(), {"x": x})

    if passes:
        assert judge() is None
    else:
        with pytest.raises(AssertionError, match="1 of 2 elements wrong"):
            judge()


def test_a_mask_value_lends_its_rounding_error_to_no_other_element():
    def masked(x, scale):
        return (x * scale).masked_fill(x < 0, -1e30)

    x = torch.linspace(-2, 1, 30)
    with pytest.raises(AssertionError, match=r"1\.01 times the expected"):
        kg.assert_matches(lambda x: masked(x, 1.01), lambda x: masked(x, 1.0), {"x": x})


def test_one_wrong_element_in_a_large_result_counts():
    def kernel(x):
        out = x * 2
        out[123, 456] *= 1.001
        return out

    with pytest.raises(AssertionError, match=r"1 of 250,000 .* only in row 123 and column 456"):
        kg.assert_matches(kernel, lambda x: x * 2, {"x": torch.ones(500, 500)})


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ((slice(None), slice(64, None)), "only in the last partial block (columns 64 to 69"),
        ((3, slice(None)), "only in row 3"),
        ((slice(None), slice(None)), "everywhere"),
        ((slice(0, None, 3), slice(0, None, 7)), "scattered"),
    ],
)
def test_errors_are_located(where, words):
    wrong = torch.zeros(8, 70, dtype=torch.bool)
    wrong[where] = True
    assert locate(wrong, {32}).startswith(words)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ((31, 2), "only in [31, 2, :]"),
        ((slice(None), slice(1, 3)), "only in [:, 1:3, :]"),
        (
            (5, slice(None), slice(64, None)),
            "only in [5, :, 64:70], the last partial block of dim 2 (blocks of 32)",
        ),
    ],
)
def test_errors_in_three_dimensions_are_located_by_an_index(where, words):
    wrong = torch.zeros(32, 4, 70, dtype=torch.bool)
    wrong[where] = True
    assert locate(wrong, {32}) == words


@pytest.mark.parametrize("inputs", [{"beta": 0.999}, {}], ids=["an input", "a constant"])
def test_a_kernel_may_take_one_minus_beta_in_float32(inputs):
    def kernel(x, beta=0.999, slip=0.0):
        return (1 - torch.tensor(beta + slip)) * x

    def reference(x, beta=0.999):
        return (1 - beta) * x

    inputs = inputs | {"x": torch.linspace(1, 2, 9)}
    kg.assert_matches(kernel, reference, inputs)
    with pytest.raises(AssertionError):
        kg.assert_matches(lambda **given: kernel(**given, slip=1e-5), reference, inputs)


@pytest.mark.parametrize("level", [-75.9, 1234.567, 9876.5])
@pytest.mark.parametrize("cols", [3, 9, 100])
def test_the_closed_form_of_a_norms_backward_is_no_finding_on_constant_rows(level, cols):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            centred = x - x.mean().nextafter(torch.tensor(0.0))  # a mean that is 1 ulp off
            ctx.rstd = (centred.square().mean() + 1e-5).rsqrt()
            ctx.unit = centred * ctx.rstd
            return ctx.unit.clone()

        @staticmethod
        def backward(ctx, up):
            return (up - up.mean() - ctx.unit * (ctx.unit * up).mean()) * ctx.rstd

    inputs = {"x": torch.full((cols,), level, requires_grad=True)}
    with pytest.raises(kg.Unsupported, match="gives zeros would pass"):  # and so no finding
        kg.assert_matches(lambda x: Norm.apply(x).sum(), lambda x: two_pass_norm(x).sum(), inputs)
