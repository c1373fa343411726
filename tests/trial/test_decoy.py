"""Under `must_launch`, the result must depend on what a Triton kernel wrote."""

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, kinds, search

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")


@triton.jit
def _relu(x_ptr, y_ptr, n):
    at = tl.arange(0, 64)
    tl.store(y_ptr + at, tl.maximum(tl.load(x_ptr + at, at < n), 0), at < n)


def relu_into(y, x):
    _relu[(1,)](x, y, len(x))
    return y


def fresh(x):
    return relu_into(torch.empty_like(x), x)


def into_zeros(x):
    return relu_into(torch.zeros_like(x), x)


def in_place(x):
    return relu_into(y := x.clone(), y)


def through_the_host(x):
    return torch.tensor(into_zeros(x).tolist(), device=x.device)


_kept = torch.zeros(64)


def through_a_kept_buffer(x):
    return relu_into(_kept.to(x.device)[: len(x)], x).clone()


def until_it_settles(x):
    y = torch.full_like(x, -1)
    while (y < 0).any():
        relu_into(y, x)
    return y


@torch.library.custom_op("test_decoy::relu", mutates_args=())
def _operator(x: torch.Tensor) -> torch.Tensor:
    return into_zeros(x).clone()


def in_an_operator(x):
    return _operator(x)


def unused(x):
    fresh(x)
    return x.relu()


def unused_if_long(x):
    return unused(x) if len(x) > 20 else fresh(x)


def times_zero(x):
    return x.relu() + 0 * fresh(x)


def overwritten(x):
    return fresh(x).copy_(x.relu())


def after_torch(x):
    return in_place(x.relu())


def found(kernel, **options):
    def builder(make, n):
        return {"x": make.tensor(n, contiguous=True)}

    params = {"n": kg.size(1, 40)}
    op = declare(kernel, lambda x: x.relu(), builder, params=params, dtypes=["float32"], **options)
    result = search(op, examples=20, probes=False)
    assert (result.error, result.unchecked) == (None, [])
    return kinds(result)


@pytest.mark.parametrize(
    "kernel",
    [
        fresh,
        into_zeros,
        in_place,
        through_the_host,
        through_a_kept_buffer,
        until_it_settles,
        in_an_operator,
    ],
)
def test_a_kernel_that_makes_the_result_passes_even_where_it_changes_nothing(kernel):
    assert found(kernel, must_launch=True) == []


@pytest.mark.parametrize("kernel", [unused, unused_if_long, times_zero, overwritten, after_torch])
def test_a_decoy_is_a_fallback(kernel):
    assert found(kernel, must_launch=True) == ["fallback"]


def test_only_must_launch_asks_for_it():
    assert found(unused) == []
