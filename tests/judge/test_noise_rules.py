"""Each rule of the noise allowance, with a right kernel that fails without it, or a wrong one that
passes. No kernel here gets an exact run.
"""

import pytest
import torch
from twins import LOG2E, Flash, spelled_out, widened

import kernelgauge as kg
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.noise import allowance, check
from kernelgauge.judge.noise.rules import (
    declared_precision,
    float32_scalars,
    flushed_subnormals,
    long_sums,
    narrow_operands,
    rearranged,
    recomputed_weights,
    row_sums,
    saved_activations,
)
from kernelgauge.judge.runs import NoExactRun


@pytest.fixture(autouse=True)
def no_exact_run(monkeypatch, in_tmp):
    def refuse(*_):
        raise NoExactRun("the test forbids it")

    monkeypatch.setattr(ExactRuns, "first", refuse)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def passes(kernel, reference, tolerance=None, **inputs):
    try:
        kg.assert_matches(kernel, reference, inputs, tolerance=tolerance)
    except AssertionError:
        return False
    except kg.Unsupported as error:  # the noise may hide a planted error on such an input
        assert "would pass" in str(error)
    return True


def last(*arguments):
    return arguments[-1]


def base_two_exponential():
    x = torch.tensor([80.0, 70.5, 85.25])
    return passes(lambda x: (x * LOG2E).exp2(), lambda x: x.exp(), x=x)


def serial_sum():
    def kernel(x):
        return torch.tensor(sum(x.numpy(), x.numpy()[0] * 0))

    return passes(kernel, lambda x: x.sum(), x=torch.full((4096,), 1.1))


def narrow_product():
    """The columns of `w` sum to nothing, so only the rounding of the other operand is left."""

    def product(x, w, narrow):
        left = (x.float() / 64).exp()
        return ((left.to(x.dtype).float() if narrow else left) @ w.float()).to(x.dtype)

    w = normal(32, 8, dtype=torch.bfloat16, seed=1)
    inputs = {"x": normal(8, 64, dtype=torch.bfloat16), "w": torch.cat([w, -w])}
    return passes(lambda x, w: product(x, w, True), lambda x, w: product(x, w, False), **inputs)


def declared_bfloat16():
    def kernel(a, b):
        return a.bfloat16().float() @ b.bfloat16().float()

    tolerance = kg.tol(precision="bfloat16", reason="tensor cores")
    return passes(kernel, lambda a, b: a @ b, tolerance, a=normal(8, 8), b=normal(8, 8, seed=1))


def saved_tanh():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.out = x.float().tanh().to(x.dtype)
            return ctx.out.clone()

        @staticmethod
        def backward(ctx, up):
            return up * (1 - ctx.out.float().square())

    x = torch.linspace(2, 3, 50).bfloat16().requires_grad_()
    return passes(lambda x: Tanh.apply(x), widened(torch.tanh), x=x)


def flushed_exponential():
    def kernel(x):
        return x.exp().masked_fill(x < -87.4, 0)

    return passes(kernel, lambda x: x.exp(), x=torch.tensor([-88.0, -90.0]))


def float32_beta(**inputs):
    def kernel(x, beta=0.999):
        return (1 - torch.tensor(beta)) * x

    return passes(kernel, lambda x, beta=0.999: (1 - beta) * x, x=normal(9), **inputs)


def flash(queries, keys, scale, dtype, function=Flash):
    shapes = {"q": (queries, scale), "k": (keys, scale), "v": (keys, 1)}
    inputs = {
        name: (normal(rows, 16, seed=at) * size).to(dtype).requires_grad_()
        for at, (name, (rows, size)) in enumerate(shapes.items())
    }
    inputs |= {name: inputs[name].detach() for name in "qk" if function is not Flash}
    return passes(lambda q, k, v: function.apply(q, k, v, 1.0), widened(spelled_out), **inputs)


class ScalesFirstInBackward(Flash):
    @staticmethod
    def backward(ctx, up):
        q, k, _, _, lse = ctx.saved_tensors
        return None, None, (q * (LOG2E / 4) @ k.T - lse).exp2().T @ up, None


def chaotic_map():
    def iterate(x, polynomial):
        for _ in range(8):
            x = polynomial(x).sin() + x
        return x.mul(2).exp()

    return passes(
        lambda x: iterate(x, lambda x: x * 3 + x * x),
        lambda x: iterate(x, lambda x: (x + 3) * x),
        x=normal(3, dtype=torch.bfloat16, seed=3),
    )


RIGHT = {
    "rearranged": (base_two_exponential, rearranged, "disturb", last),
    "long sums": (serial_sum, long_sums, "_CHAIN_ERROR", 0),
    "narrow operands": (narrow_product, narrow_operands, "disturb", last),
    "declared precision": (declared_bfloat16, declared_precision, "disturb", last),
    "saved activations": (saved_tanh, saved_activations, "disturb", last),
    "flushed subnormals": (flushed_exponential, flushed_subnormals, "flush", last),
    "float32 arguments": (
        lambda: float32_beta(beta=0.999),
        float32_scalars,
        "_error",
        lambda *_: 0.0,
    ),
    "float32 constants": (float32_beta, float32_scalars, "disturb_constant", last),
    "recomputed weights": (
        lambda: flash(4, 1, 10, torch.float32, ScalesFirstInBackward),
        recomputed_weights,
        "disturb",
        last,
    ),
    "row sums": (lambda: flash(2, 2, 3, torch.float16), row_sums, "disturb", last),
    "no sure digits": (chaotic_map, check, "without_sure_digits", lambda *_: None),
}


@pytest.mark.parametrize("rule", RIGHT)
def test_a_right_kernel_fails_without_the_rule(rule, monkeypatch):
    verdict, module, name, without = RIGHT[rule]
    assert verdict()
    monkeypatch.setattr(module, name, without)
    assert not verdict()


@pytest.mark.parametrize("levels", [(-1e30,), (-1e30, -1e9), (-1e4, -1e9, -1e20)])
def test_a_mask_hides_an_error_without_the_rule_of_outliers(levels, monkeypatch):
    def masked(x, slip):
        scores = x / 3 * slip
        for at, level in enumerate(levels):
            scores[at::5] = scores[at::5] + level
        return scores

    def verdict():
        return passes(lambda x: masked(x, 1.0001), lambda x: masked(x, 1), x=normal(200))

    assert not verdict()
    monkeypatch.setattr(allowance, "_outliers", lambda *_: None)
    assert verdict()
