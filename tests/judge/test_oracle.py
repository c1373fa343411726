import pytest
import torch
import torch.nn.functional as F

import kernelgauge as kg
from kernelgauge.judge.noise.draw import Draw
from kernelgauge.judge.noise.oracle import NoisyOracle
from kernelgauge.judge.oracle.mode import Oracle


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def in_place_through_a_view(x):
    out = torch.zeros(x.shape, dtype=x.dtype)
    out.t()[1:].add_(x.t()[1:] / 3)
    return out.mul_(0.1)


def rotate(x):
    pairs = torch.view_as_complex(x.to(torch.promote_types(x.dtype, torch.float32)).view(4, 3, 2))
    return torch.view_as_real(pairs * pairs.conj().flip(0) / 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, (6,)),
        lambda x: (x @ x.T / 3).softmax(-1),
        lambda x: (x / 3).sort().values.cumsum(0),
        lambda x: (x / 7)[x > 0],
        lambda x: x / (x / 3).sum().item(),
        lambda x: torch._foreach_div([x, x], 3)[1],
        in_place_through_a_view,
        rotate,
    ],
)
def test_the_oracle_is_the_function_in_float64(function):
    x = normal(4, 6)
    with Oracle() as oracle:
        result = function(x)
    assert result.dtype == function(x).dtype
    torch.testing.assert_close(oracle.wide(result), function(x.double()), rtol=1e-13, atol=1e-14)


def test_internal_casts_do_not_round():
    x = normal(50)
    with Oracle() as oracle, torch.inference_mode():
        result = (x.float() / 3).half().to(x.dtype)
    assert torch.equal(oracle.wide(result), x.double() / 3)


def test_gradients_are_in_float64_too():
    x, wide = normal(4, 6).requires_grad_(), normal(4, 6).double().requires_grad_()
    with Oracle() as oracle:
        [grad] = torch.autograd.grad(x.float().softmax(-1)[:, 0].sum(), x)
    [expected] = torch.autograd.grad(wide.softmax(-1)[:, 0].sum(), wide)
    torch.testing.assert_close(oracle.wide(grad), expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(torch.int16) >> 7,
        lambda x: torch.rand_like(x),
        lambda x: x.to(torch.float8_e4m3fn).float(),
        lambda x: torch.full((1,), torch.finfo(x.dtype).eps),
    ],
)
def test_what_depends_on_the_dtype_is_as_it_was(function):
    x = normal(20)
    with torch.random.fork_rng():
        expected = function(x)
    with torch.random.fork_rng(), Oracle() as oracle:
        result = function(x)
    assert torch.equal(oracle.wide(result).double(), expected.double())


def test_noise_has_the_size_of_the_dtype_that_the_reference_uses():
    x = normal(1000)
    with NoisyOracle(Draw(0, x.dtype, None, true_size=False)) as noisy:
        wide, narrow, moved = x.float() / 3, x / 3, x.flip(0).relu()
    error = [(noisy.wide(r) * 3 / x.double() - 1).abs().max() for r in (wide, narrow)]
    assert 1e-8 < error[0] < 1e-6
    assert 1e-3 < error[1] < 1e-1
    assert torch.equal(noisy.wide(moved), x.flip(0).relu().double())


@torch.library.custom_op("oracle_test::count", mutates_args=["x", "calls"])
def count(x: torch.Tensor, calls: torch.Tensor, error: str) -> None:
    calls += 1
    x += 1
    if x.dtype == torch.float64:
        if error == "no memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        raise RuntimeError(error)


def test_an_operator_that_refuses_float64_runs_once_and_is_named():
    x, calls = torch.zeros(2), torch.tensor(0)
    with Oracle() as oracle:
        count(x, calls, "float32 only")
    assert (oracle.wide(x).tolist(), int(calls)) == ([1, 1], 1)
    assert oracle.not_widened == {"oracle_test.count.default"}


def test_a_lack_of_memory_is_no_reason_to_run_in_less_precision():
    with Oracle(), pytest.raises(RuntimeError, match="allocate memory"):
        count(torch.zeros(2), torch.tensor(0), "no memory")


def test_an_error_of_the_oracles_own_is_reported_and_nothing_runs_twice():
    class Faulty(Oracle):
        def trace(self, op, args, result):
            raise KeyError

    x = torch.zeros(2)
    with Faulty(), pytest.raises(kg.Unsupported, match="the oracle failed on aten"):
        x.add_(1)
    assert x.tolist() == [1, 1]
