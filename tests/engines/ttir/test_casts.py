import pytest
import torch
from emulated import apply, assert_same_bits, every_value, samples

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
HALVES = [torch.float16, torch.bfloat16]
INTEGERS = [torch.int16, torch.int32, torch.int64]


def nearest(x, dtype):
    """torch's cast, but saturating for fp8 as PTX does."""
    limit = torch.finfo(dtype).max
    return (x.float().clamp(-limit, limit) if dtype in FP8 else x).to(dtype)


def around_every_tie(dtype, wide=torch.float32):
    """Each value, each midpoint between neighbours, and the floats on either side of those."""
    values = every_value(dtype).to(wide)
    values = values[values.isfinite()].unique()
    ties = values[1:] / 2 + values[:-1] / 2
    return values, ties, ties.nextafter(values[:-1]), ties.nextafter(values[1:])


@pytest.mark.parametrize("source", FP8 + HALVES, ids=str)
@pytest.mark.parametrize("target", [*FP8, *HALVES, torch.float32, torch.float64], ids=str)
def test_every_narrow_value_converts_exactly(source, target):
    every = every_value(source).repeat(16 // source.itemsize**4)
    # Large tiles take faster paths, and tiles without NaN and infinity others again.
    for x in (every, every[every.float().isfinite()], every[:256]):
        expected = x if source == target else nearest(x.float(), target)
        assert_same_bits(apply("tt.fp_to_fp", x, dtype=target), expected)


@pytest.mark.parametrize("dtype", FP8 + HALVES, ids=str)
def test_float32_rounds_to_nearest_even(dtype):
    x = torch.cat([*around_every_tie(dtype), samples(torch.float32, 0, 1 << 16)])
    for part in (x, x[x.abs() < 6e4], x[(x.abs() < 6e4) & (x.abs() > 1e-4)], x[-64:]):
        assert_same_bits(apply("arith.truncf", part, dtype=dtype), nearest(part, dtype))


@pytest.mark.parametrize("dtype", FP8 + HALVES, ids=str)
def test_float64_is_not_rounded_twice(dtype):
    values, _, below, above = around_every_tie(dtype, torch.float64)
    assert apply("arith.truncf", below, dtype=dtype).double().equal(values[:-1])
    assert apply("arith.truncf", above, dtype=dtype).double().equal(values[1:])


@pytest.mark.parametrize("dtype", FP8 + HALVES, ids=str)
def test_rounding_toward_zero(dtype):
    values, *between = around_every_tie(dtype)
    expected = torch.where(between[0] > 0, values[:-1], values[1:])
    for x in between:
        assert (
            apply("tt.fp_to_fp", x, attributes="rounding = 0", dtype=dtype).float().equal(expected)
        )
    huge = apply("tt.fp_to_fp", torch.tensor([3.4e38]), attributes="rounding = 0", dtype=dtype)
    assert huge.item() == torch.finfo(dtype).max


@pytest.mark.parametrize("source", [*HALVES, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("target", INTEGERS, ids=str)
def test_floats_truncate_and_saturate(source, target):
    x, info = samples(source, 0).nan_to_num(0, torch.inf, -torch.inf), torch.iinfo(target)
    whole = [int(value) for value in x.double().nan_to_num().tolist()]
    signed = [min(max(value, info.min), info.max) for value in whole]
    assert apply("arith.fptosi", x, dtype=target).tolist() == signed
    modulus = 1 << info.bits
    actual = [value % modulus for value in apply("arith.fptoui", x, dtype=target).tolist()]
    assert actual == [min(max(value, 0), modulus - 1) for value in whole]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (torch.float32, torch.int32, 0),
        (torch.float32, torch.int64, -(2**63)),
        (torch.float64, torch.int32, -(2**31)),
    ],
)
def test_nan_becomes_the_integer_that_the_ptx_gives(source, target, expected):
    nan = torch.full((1,), torch.nan, dtype=source)
    assert apply("arith.fptosi", nan, dtype=target).item() == expected


@pytest.mark.parametrize("source", [torch.int8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("target", [*HALVES, torch.float32, torch.float64], ids=str)
def test_integers_round_to_floats(source, target):
    x = samples(source, 0)
    assert_same_bits(apply("arith.sitofp", x, dtype=target), x.to(target))
    unsigned = x.long() % (1 << 8 * source.itemsize)
    assert_same_bits(apply("arith.uitofp", x, dtype=target), unsigned.to(target))


def test_integers_change_width():
    short, long = samples(torch.int16, 0), samples(torch.int64, 0)
    assert apply("arith.extsi", short, dtype=torch.int64).equal(short.long())
    assert apply("arith.extui", short, dtype=torch.int64).equal(short.long() % 65536)
    assert apply("arith.trunci", long, dtype=torch.int16).equal(long.short())
    assert apply("arith.trunci", long, dtype=torch.bool).equal(long % 2 == 1)


def test_a_bitcast_keeps_the_payload_of_a_nan():
    x = every_value(torch.bfloat16)
    assert apply("tt.bitcast", x, dtype=torch.int16).equal(x.view(torch.int16))
