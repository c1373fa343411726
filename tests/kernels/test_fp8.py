"""The quantiser, and what the suite of `fp8_linear` takes for granted of its reference."""

import pytest
import torch
from kernel_calls import arguments, randn, with_gradients

import kernelgauge as kg
from kernelgauge import kernels, reference


def assert_same_bits(actual, expected):
    (q, scale), (expected_q, expected_scale) = actual, expected
    assert torch.equal(q.view(torch.uint8), expected_q.view(torch.uint8))
    assert torch.equal(scale, expected_scale)


@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_quantiser_has_the_bits_of_its_reference(cuda, block_rows, dtype):
    x = randn(150, 300, dtype=dtype).detach() * randn(150, 1, dtype=dtype).detach().mul(8).exp()
    x[:128, 128:256] = 0
    for matrix in (x, x.T, x[::2, ::3], x[:0], x[:, :0]):
        assert_same_bits(
            kernels.fp8_quantize(matrix, block_rows=block_rows),
            reference.fp8_quantize(matrix, block_rows=block_rows),
        )


def test_the_quantiser_compiles(cuda):
    x = randn(5, 200)
    compiled = torch.compile(kernels.fp8_quantize, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x), kernels.fp8_quantize(x))


def test_each_block_is_restored_to_within_the_spacing_of_e4m3():
    torch.manual_seed(0)
    x = torch.randn(3, 384) * torch.tensor([1e-20, 0, 1e20]).repeat_interleave(128)
    q, scale = reference.fp8_quantize(x)
    scale = scale.repeat_interleave(128, 1)
    assert ((q.float() * scale - x).abs() <= x.abs() / 16 + scale / 1024).all()


def test_the_reference_is_within_a_few_percent_of_a_plain_product():
    torch.manual_seed(0)
    shapes = {"x": (2, 70, 300), "weight": (200, 300), "bias": (200,)}
    inputs = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    plain = with_gradients(reference.linear, inputs)
    for actual, expected in zip(with_gradients(reference.fp8_linear, inputs), plain, strict=True):
        assert 0.005 < (actual - expected).norm() / expected.norm() < 0.06


def test_a_weight_that_was_quantised_beforehand_gives_the_same_bits(cuda):
    inputs = arguments("fp8_linear")
    inputs["weight"].requires_grad_(False)
    weight, scale = kernels.fp8_quantize(inputs["weight"], block_rows=128)
    stored = with_gradients(kernels.fp8_linear, inputs | {"weight": weight, "weight_scale": scale})
    torch.testing.assert_close(stored, with_gradients(kernels.fp8_linear, inputs), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"^weight_scale must have shape \[1, 1\]"):
        kernels.fp8_linear(inputs["x"], weight, weight_scale=scale[0])


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_shows_in_its_row(cuda, bad):
    x = randn(2, 32).detach()
    x[0, 3] = bad
    assert kernels.fp8_linear(x, randn(16, 32)).isfinite().sum(1).tolist() == [0, 16]


def test_autocast_sets_the_dtype_of_the_result(cuda):
    with torch.autocast("cuda", torch.bfloat16):
        y, *gradients = with_gradients(kernels.fp8_linear, arguments("fp8_linear"))
    assert y.dtype == torch.bfloat16
    assert all(gradient.dtype == torch.float32 for gradient in gradients)


def test_a_card_before_hopper_is_refused():
    with kg.emulate("a100"), pytest.raises(ValueError, match=r"^x must be on .* Hopper .*A100"):
        kernels.fp8_linear(**arguments("fp8_linear"))
