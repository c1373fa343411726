"""Integer instructions, against Python's integers and the definitions in the PTX manual."""

import itertools
import operator

import numpy as np
import pytest
from ptx_instructions import run_instruction, run_lines

from kernelgauge.model.errors import Unsupported

TYPES = ["u16", "s16", "u32", "s32", "u64", "s64"]
COUNT = 256


def dtype_of(type_):
    return np.dtype(f"{'i' if type_[0] == 's' else 'u'}{int(type_[1:]) // 8}")


def integers(type_, seed):
    """Random values of every size, after all pairs of edges if the seeds are 0 and 1."""
    dtype, rng = dtype_of(type_), np.random.default_rng(seed)
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max, COUNT, dtype, endpoint=True)
    values[::2] >>= rng.integers(0, info.bits, COUNT // 2).astype(dtype)
    edges = [0, 1, 2, info.max, info.max - 1, info.min, -1 if info.min else info.max // 2 + 1]
    values[:49] = [pair[seed % 2] for pair in itertools.product(edges, edges)]
    return values


def counts(seed, beyond=70):
    return np.random.default_rng(seed).integers(0, beyond, COUNT).astype(np.uint32)


def check(mnemonic, result_type, function, *sources):
    dtype = dtype_of(result_type)
    wanted = [
        function(*map(int, row)) % (1 << 8 * dtype.itemsize) for row in zip(*sources, strict=True)
    ]
    found = run_instruction(mnemonic, dtype, *sources)
    assert found.view(f"u{dtype.itemsize}").tolist() == wanted, mnemonic


def field(value, start, width, is_signed=False):
    bits = value >> start & (1 << width) - 1
    return bits - (bits >> width - 1 << width) if is_signed else bits


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("type_", TYPES)
def test_arithmetic(type_):
    a, b, c = (integers(type_, seed) for seed in range(3))
    width, divisors = int(type_[1:]), np.where(b == 0, 7, b)
    for name, function in [
        ("add", operator.add),
        ("sub", operator.sub),
        ("min", min),
        ("max", max),
    ]:
        check(f"{name}.{type_}", type_, function, a, b)
    check(f"mul.lo.{type_}", type_, operator.mul, a, b)
    check(f"mul.hi.{type_}", type_, lambda a, b: a * b >> width, a, b)
    check(f"mad.lo.{type_}", type_, lambda a, b, c: a * b + c, a, b, c)
    check(f"mad.hi.{type_}", type_, lambda a, b, c: (a * b >> width) + c, a, b, c)
    check(f"sad.{type_}", type_, lambda a, b, c: abs(a - b) + c, a, b, c)
    check(f"div.{type_}", type_, truncated_quotient, a, divisors)
    check(f"rem.{type_}", type_, lambda a, b: a - b * truncated_quotient(a, b), a, divisors)
    check(f"shr.{type_}", type_, operator.rshift, a, counts(0))
    if width < 64:
        wide = f"{type_[0]}{2 * width}"
        check(f"mul.wide.{type_}", wide, operator.mul, a, b)
        check(f"mad.wide.{type_}", wide, lambda a, b, c: a * b + c, a, b, integers(wide, 2))
    if type_[0] == "s":
        check(f"neg.{type_}", type_, operator.neg, a)
        check(f"abs.{type_}", type_, abs, a)


def test_saturation_and_24_bit_products():
    a, b = integers("s32", 0), integers("s32", 1)
    check("add.sat.s32", "s32", lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1), a, b)
    check("sub.sat.s32", "s32", lambda a, b: min(max(a - b, -(2**31)), 2**31 - 1), a, b)
    check("mul24.lo.s32", "s32", lambda a, b: field(a, 0, 24, True) * field(b, 0, 24, True), a, b)
    check("mul24.hi.u32", "u32", lambda a, b: field(a, 0, 24) * field(b, 0, 24) >> 16, a, b)


@pytest.mark.parametrize("name", ["add", "sub"])
def test_carries_make_a_wider_integer(name):
    a, b = (np.stack([integers("u32", seed + 2 * at) for at in range(3)], 1) for seed in range(2))
    lines = f"""{name}.cc.u32 r0_0, a_0, b_0; {name}c.cc.u32 r0_1, a_1, b_1;
        {name}c.u32 r0_2, a_2, b_2;"""
    found = run_lines(lines, (np.uint32, 3), a, b)
    for rows in zip(found, a, b, strict=True):
        result, x, y = (int.from_bytes(row.tobytes(), "little") for row in rows)
        assert result == getattr(operator, name)(x, y) % 2**96


def test_a_product_with_carries():
    a, b, c = (integers("u32", seed) for seed in range(3))
    lines = "mad.lo.cc.u32 t0, a, b, c; madc.hi.u32 t1, a, b, 0; mov.b64 r0, {t0, t1};"
    assert (run_lines(lines, np.uint64, a, b, c) == a.astype(np.uint64) * b + c).all()


@pytest.mark.parametrize("width", [16, 32, 64])
def test_logic(width):
    type_ = f"b{width}"
    a, b = integers(type_, 0), integers(type_, 1)
    for name, function in [("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)]:
        check(f"{name}.{type_}", type_, function, a, b)
    check(f"not.{type_}", type_, operator.invert, a)
    check(f"cnot.{type_}", type_, lambda a: int(not a), a)
    check(f"shl.{type_}", type_, operator.lshift, a, counts(0))


@pytest.mark.parametrize("width", [32, 64])
def test_bit_fields(width):
    bits, signed = integers(f"u{width}", 0), integers(f"s{width}", 0)
    starts, lengths = counts(0), counts(1)

    def inserted(a, b, start, length):
        mask = (1 << length) - 1 << start
        return b & ~mask | a << start & mask

    check(f"bfe.u{width}", f"u{width}", field, bits, starts, lengths)
    check(
        f"bfe.s{width}",
        f"s{width}",
        lambda a, s, n: n and field(a, s, n, True),
        signed,
        starts,
        lengths,
    )
    check(f"bfi.b{width}", f"u{width}", inserted, bits, integers(f"u{width}", 1), starts, lengths)
    check(f"popc.b{width}", "u32", int.bit_count, bits)
    check(f"clz.b{width}", "u32", lambda a: width - a.bit_length(), bits)
    check(f"brev.b{width}", f"u{width}", lambda a: int(f"{a:0{width}b}"[::-1], 2), bits)
    check(f"bfind.s{width}", "u32", lambda a: max(a, ~a).bit_length() - 1, signed)
    check(f"bfind.shiftamt.u{width}", "u32", lambda a: width - a.bit_length() if a else -1, bits)


def test_funnel_shifts_masks_and_searches():
    a, b, n = integers("u32", 0), integers("u32", 1), counts(0)
    for mode, limit in [("wrap", lambda n: n % 32), ("clamp", lambda n: min(n, 32))]:
        check(
            f"shf.l.{mode}.b32",
            "u32",
            lambda a, b, n, f=limit: (b << 32 | a) << f(n) >> 32,
            a,
            b,
            n,
        )
        check(f"shf.r.{mode}.b32", "u32", lambda a, b, n, f=limit: (b << 32 | a) >> f(n), a, b, n)
        check(
            f"bmsk.{mode}.b32", "u32", lambda s, n, f=limit: (1 << f(n)) - 1 << f(s), counts(1), n
        )
    check("szext.clamp.s32", "s32", lambda a, n: n and field(a, 0, min(n, 32), True), a, n)

    def nth_set_bit(mask, start, count):
        places = range(start, 32) if count > 0 else range(start, -1, -1) if count else [start]
        found = [place for place in places if mask >> place & 1]
        return [*found[max(abs(count), 1) - 1 :], -1][0]

    check("fns.b32", "u32", nth_set_bit, a, counts(0, 32), counts(1, 9).astype(np.int32) - 4)


def test_a_table_of_truth():
    a, b, c = (integers("u32", seed) for seed in range(3))
    table = (0xF0 & 0xCC | ~0xF0) ^ 0xAA
    found = run_lines(f"lop3.b32 r0, a, b, c, {table & 0xFF};", np.uint32, a, b, c)
    assert (found == (a & b | ~a) ^ c).all()


@pytest.mark.parametrize(
    ("mode", "selector"),
    [
        ("", lambda c, at: field(c, 4 * at, 4)),
        (".f4e", lambda c, at: c % 4 + at),
        (".b4e", lambda c, at: (c % 4 - at) % 8),
        (".rc8", lambda c, at: c % 4),
        (".ecl", lambda c, at: max(c % 4, at)),
        (".ecr", lambda c, at: min(c % 4, at)),
        (".rc16", lambda c, at: c % 2 * 2 + at % 2),
    ],
)
def test_permutes(mode, selector):
    def permuted(a, b, c):
        chosen = [selector(c, at) for at in range(4)]
        picked = [field(b << 32 | a, 8 * (choice % 8), 8) for choice in chosen]
        signs = [255 * (byte >> 7) for byte in picked]
        return sum((signs if chosen[at] >= 8 else picked)[at] << 8 * at for at in range(4))

    check(f"prmt.b32{mode}", "u32", permuted, *(integers("u32", seed) for seed in range(3)))


@pytest.mark.parametrize(("first", "second"), list(itertools.product("us", "us")))
def test_packed_integers(first, second):
    a, b, c = (integers("u32", seed) for seed in range(3))
    x, halves = (
        a.view(f"{first.replace('s', 'i')}{size}").reshape(COUNT, -1).astype(int) for size in (1, 2)
    )
    y = b.view(f"{second.replace('s', 'i')}1").reshape(COUNT, 4).astype(int)
    types = f"{first}32.{second}32"
    for mnemonic, terms in [
        (f"dp4a.{types}", x * y),
        (f"dp2a.lo.{types}", halves * y[:, :2]),
        (f"dp2a.hi.{types}", halves * y[:, 2:]),
        (f"vabsdiff4.u32.{types}.add", abs(x - y)),
    ]:
        assert (run_instruction(mnemonic, np.uint32, a, b, c) == (terms.sum(1) + c) % 2**32).all()
    for mnemonic, wanted in [
        (f"vsub4.s32.{types}.sat", (x - y).clip(-128, 127)),
        (f"vadd4.u32.{types}", x + y),
        (f"vmax4.u32.{types}", np.maximum(x, y)),
        (f"vset4.{types}.ge", (x >= y).astype(int)),
    ]:
        found = run_instruction(mnemonic, np.uint32, a, b, c)
        assert (found.view(np.uint8) == wanted.ravel() % 256).all(), mnemonic


@pytest.mark.parametrize("source", ["u8", "s8", *TYPES])
def test_conversions(source):
    a = integers(source, 0)
    for result in ["u8", "s8", *TYPES]:
        info = np.iinfo(dtype_of(result))
        check(f"cvt.{result}.{source}", result, int, a)
        check(f"cvt.sat.{result}.{source}", result, lambda a, i=info: min(max(a, i.min), i.max), a)


def test_saturating_packs():
    a, b, c = integers("s32", 0) >> 20, integers("s32", 1) >> 20, integers("u32", 2)

    def packed(a, b, c):
        high, low = (min(max(value, -128), 127) % 256 for value in (a, b))
        return c << 16 | high << 8 | low

    check("cvt.pack.sat.s8.s32.b32", "u32", packed, a, b, c)
    check("cvt.pack.sat.u16.s32", "u32", lambda a, b: max(a, 0) << 16 | max(b, 0), a, b)


@pytest.mark.parametrize("type_", TYPES)
def test_comparisons(type_):
    a, b = integers(type_, 0), integers(type_, 1)
    for name in ("lt", "le", "eq", "ne", "ge", "gt"):
        compare = getattr(operator, name)
        check(f"set.{name}.u32.{type_}", "u32", lambda a, b, f=compare: -f(a, b), a, b)


def test_predicates_are_combined():
    a, b, c = (integers("s32", seed) for seed in range(3))
    lines = """setp.gt.s32 p, c, 0; setp.lt.and.s32 p|q, a, b, !p; selp.s32 r0, a, b, p;
        not.pred q, q; selp.s32 r1, 1, 0, q; slct.s32.s32 r2, a, b, c;"""
    chosen, opposite, by_sign = run_lines(lines, [np.int32, np.int32, np.int32], a, b, c)
    assert (chosen == np.where((a < b) & (c <= 0), a, b)).all()
    assert (opposite == ~((a >= b) & (c <= 0))).all()
    assert (by_sign == np.where(c >= 0, a, b)).all()


@pytest.mark.parametrize(
    "mnemonic", ["add.s16x2", "min.relu.s32", "mul.wide.u64", "vmad.u32.u32.u32"]
)
def test_a_form_that_is_not_known_is_unsupported_by_name(mnemonic):
    with pytest.raises(Unsupported, match=mnemonic):
        run_instruction(mnemonic, np.uint32, counts(0), counts(1))
