"""Operations on whole tiles: products, reductions and scans."""

import pytest
import torch
from emulated import ELEMENTS, apply, assert_same_bits


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def dot(a, b, total, precision=2):
    attributes = f"inputPrecision = {precision}"
    return apply("tt.dot", a, b, total, attributes=attributes, dtype=total.dtype, shape=total.shape)


def combine(kind, name, x, axis, reverse="false"):
    element = ELEMENTS[x.dtype]
    region = (
        f"^bb0(%u: {element}, %v: {element}):\n"
        f'%w = "arith.{name}"(%u, %v) : () -> {element}\n"tt.{kind}.return"(%w) : () -> ()'
    )
    shape = x.shape if kind == "scan" else x.sum(axis).shape
    attributes = f"axis = {axis}, reverse = {reverse}"
    return apply(f"tt.{kind}", x, attributes=attributes, shape=shape, region=region)


@pytest.mark.parametrize(
    "dtype",
    [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32],
    ids=str,
)
def test_products_accumulate_in_float32(dtype):
    a, b, total = (
        randn(2, 16, 128, dtype=dtype),
        randn(2, 128, 32, dtype=dtype, seed=1),
        randn(2, 16, 32),
    )
    exact = a.double() @ b.double() + total
    torch.testing.assert_close(dot(a, b, total).double(), exact, rtol=0, atol=3e-5)


def test_a_product_does_not_depend_on_its_place_in_the_tile():
    q, k = randn(64, 64).bfloat16(), randn(16, 64, seed=1).bfloat16()
    scores = dot(q, k.T, torch.zeros(64, 16))
    assert scores.equal(dot(k, q.T, torch.zeros(16, 64)).T)
    assert scores[48:].equal(dot(q[48:], k.T, torch.zeros(16, 16)))


@pytest.mark.parametrize("special", [1.0, torch.inf, torch.nan])
@pytest.mark.parametrize(("rows", "columns"), [(0, 5), (17, 256), (128, 33), (100, 200)])
def test_a_tile_that_ends_in_zeros_has_the_whole_product(rows, columns, special):
    a, b, total = randn(2, 128, 32), randn(2, 32, 256, seed=1), randn(2, 128, 256, seed=2)
    a[0, rows // 2 :], a[1, rows:], b[..., columns:], b[1, 3, 4] = 0, 0, 0, special
    expected = (a.double() @ b.double()).float() + total
    torch.testing.assert_close(dot(a, b, total), expected, rtol=0, atol=0, equal_nan=True)


def test_tf32_drops_the_low_thirteen_bits():
    a, identity, zero = randn(16, 16), torch.eye(16), torch.zeros(16, 16)
    truncated = (a.view(torch.int32) & ~0x1FFF).view(torch.float32)
    assert dot(a, identity, zero, precision=0).equal(truncated)
    assert dot(identity, a, zero, precision=0).equal(truncated)
    assert dot(a, identity, zero).equal(a)


def test_split_products_lie_between_tf32_and_float32():
    a, b = randn(64, 64), randn(64, 64, seed=1)
    tf32, tf32_x3, ieee, bf16_x3 = (
        (dot(a, b, torch.zeros(64, 64), precision) - a.double() @ b.double()).abs().mean()
        for precision in range(4)
    )
    assert ieee < tf32_x3 < bf16_x3 < tf32 / 30


def test_a_float16_accumulator_loses_small_terms():
    a, total = torch.full((16, 256), 0.125).half(), torch.full((16, 16), 2048.0).half()
    assert dot(a, a.T, total).equal(total)
    assert dot(a, a.T, total.float()).equal(total.float() + 4)


def test_int8_products_are_exact():
    a, b = (randn(32, 2048, seed=seed).abs().mul(99).clamp(0, 127).char() for seed in (0, 1))
    total = torch.ones(32, 32, dtype=torch.int32)
    assert dot(a, b.T, total).equal((a.long() @ b.T.long() + 1).int())


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_sums_round_at_each_level(dtype, axis):
    x = randn(64, 64, dtype=dtype)
    level = x.movedim(axis, 0)
    while len(level) > 1:
        level = level[0::2] + level[1::2]
    assert_same_bits(combine("reduce", "addf", x, axis), level[0])
    assert not level[0].equal(x.sum(axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_float32_sums_do_not_drift(axis):
    x = torch.full((1 << 15, 2), 0.1).movedim(0, axis)
    exact = x.double()
    total, running = combine("reduce", "addf", x, axis), combine("scan", "addf", x, axis)
    torch.testing.assert_close(total.double(), exact.sum(axis), rtol=1e-6, atol=0)
    torch.testing.assert_close(running.double(), exact.cumsum(axis), rtol=1e-6, atol=0)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    ("name", "dtype", "function"),
    [
        ("addi", torch.int32, torch.cumsum),
        ("muli", torch.int64, torch.cumprod),
        ("maxsi", torch.int8, lambda x, axis: x.cummax(axis).values),
        ("minnumf", torch.bfloat16, lambda x, axis: x.cummin(axis).values),
        ("maximumf", torch.float32, lambda x, axis: x.cummax(axis).values),
    ],
)
def test_reductions_and_scans(name, dtype, function, axis):
    x = (randn(2, 8, 32) * 9).to(dtype)
    running = function(x, axis).to(dtype)
    assert combine("scan", name, x, axis).equal(running)
    assert combine("scan", name, x.flip(axis), axis, reverse="true").equal(running.flip(axis))
    assert combine("reduce", name, x, axis).equal(running.select(axis, -1))


@pytest.mark.parametrize("nans", [0, 3])
def test_the_maxima_of_many_rows_pass_over_nan(nans):
    x = randn(512, 64)
    x[7, :nans] = torch.nan
    assert_same_bits(combine("reduce", "maxnumf", x, 1), x.nan_to_num(-torch.inf).amax(1))
