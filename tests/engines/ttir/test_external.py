"""libdevice and inline PTX."""

import inspect
import math
import re
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from emulated import apply, assert_same_bits, flushed, samples
from triton.language.extra.cuda import libdevice

from kernelgauge.engines.ttir.ir import Operation, Type, Value
from kernelgauge.engines.ttir.ops import BUILDERS
from kernelgauge.model.errors import Unsupported


def call(symbol, *operands, dtype=None):
    return apply(
        "tt.extern_elementwise", *operands, attributes=f'symbol = "__nv_{symbol}"', dtype=dtype
    )


def ptx(code, *operands, dtype=None, pack=1):
    attributes = f'asm_string = "{code}", packed_element = {pack}'
    return apply("tt.elementwise_inline_asm", *operands, attributes=attributes, dtype=dtype)


SAME_NAME = """acos acosh asin asinh atan atanh cos cosh erf erfc erfinv exp exp2 expm1 lgamma
log log10 log1p log2 rsqrt sin sinh tan tanh trunc"""
UNARY = {f"{name}f": getattr(torch, name) for name in SAME_NAME.split()} | {
    "fast_expf": torch.exp,
    "fast_logf": torch.log,
    "exp10f": lambda x: 10**x,
    "rintf": torch.round,
    "roundf": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "normcdff": lambda x: torch.erfc(-x / math.sqrt(2)) / 2,
    "saturatef": lambda x: x.clamp(0, 1).nan_to_num(0),
    "frcp_rn": torch.reciprocal,
}


@pytest.mark.parametrize("symbol", UNARY)
def test_functions_of_one_float(symbol):
    x = samples(torch.float32, 0)
    x = x.nan_to_num(1, 2, 3) if symbol == "lgammaf" else x
    expected = UNARY[symbol]((flushed(x) if symbol == "rsqrtf" else x).double()).float()
    torch.testing.assert_close(call(symbol, x), expected, rtol=2e-7, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("name", ["atan2", "copysign", "hypot", "pow"])
def test_functions_of_two_floats(name):
    a, b = samples(torch.float32, 0), samples(torch.float32, 1)
    expected = getattr(torch, name)(a.double(), b.double()).float()
    torch.testing.assert_close(
        call(f"{name}f", a, b), expected, rtol=2e-7, atol=1e-38, equal_nan=True
    )


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_directed_rounding_brackets_the_exact_result(name):
    random = torch.Generator().manual_seed(0)
    a, b = (
        torch.randn(2, 512, generator=random) * torch.randn(2, 512, generator=random).mul(12).exp()
    )
    down, up, inward = (call(f"f{name}_{mode}", a, b) for mode in ("rd", "ru", "rz"))
    method = getattr(Fraction, "__truediv__" if name == "div" else f"__{name}__")
    for x, y, low, high in zip(*(tensor.tolist() for tensor in (a, b, down, up)), strict=True):
        assert low <= method(Fraction(x), Fraction(y)) <= high
    assert down.nextafter(up).equal(up)
    assert inward.equal(down.where(down >= 0, up))


RARE = {
    "sinpif": lambda x: math.sin(math.pi * x),
    "cospif": lambda x: math.cos(math.pi * x),
    "logbf": lambda x: math.floor(math.log2(abs(x))),
    "rcbrtf": lambda x: 1 / math.cbrt(x),
    "tgammaf": math.gamma,
    "erfcxf": lambda x: math.exp(x * x) * math.erfc(x),
    "remainderf": math.remainder,
    "fdimf": lambda x, y: max(x - y, 0),
    "rhypotf": lambda x, y: 1 / math.hypot(x, y),
    "fast_fdividef": lambda x, y: x / y,
    "norm3df": lambda x, y, z: math.hypot(x, y, z),
    "fmaf_rn": lambda x, y, z: x * y + z,
}


@pytest.mark.parametrize("symbol", RARE)
def test_functions_that_torch_lacks(symbol):
    arity = len(inspect.signature(RARE[symbol]).parameters)
    operands = torch.randn(arity, 256, generator=torch.Generator().manual_seed(0)) * 2
    expected = torch.tensor(list(map(RARE[symbol], *operands.tolist())), dtype=torch.float32)
    torch.testing.assert_close(call(symbol, *operands), expected, rtol=2e-7, atol=0)


def test_functions_of_mixed_types():
    x, n = torch.tensor([0.75, -3.0]), torch.tensor([2, -(2**24) - 1], dtype=torch.int32)
    assert call("ldexpf", x, n).tolist() == [3, 0]
    assert call("powif", x, n.clamp(min=-1)).equal(x ** n.clamp(min=-1))
    assert call("ilogbf", x, dtype=torch.int32).tolist() == [-1, 1]
    assert call("int2float_rd", n, dtype=x.dtype).tolist() == [2, -(2**24) - 2]
    assert call("int2float_rz", n, dtype=x.dtype).tolist() == [2, -(2**24)]
    assert call("float_as_int", x, dtype=n.dtype).equal(x.view(n.dtype))
    high, low = (call(f"double2{half}int", x.double() / 7, dtype=n.dtype) for half in ("hi", "lo"))
    assert call("hiloint2double", high, low, dtype=torch.float64).equal(x.double() / 7)


def test_integer_functions():
    x = samples(torch.int32, 0, 512)
    digits = [f"{value % 2**32:032b}" for value in x.tolist()]
    assert call("popc", x).tolist() == [word.count("1") for word in digits]
    assert call("clz", x).tolist() == [32 - len(word.lstrip("0")) for word in digits]
    assert call("ffs", x).tolist() == [word[::-1].find("1") + 1 for word in digits]
    assert (call("brev", x).long() % 2**32).tolist() == [int(word[::-1], 2) for word in digits]
    assert call("mulhi", x, x.flip(0)).equal((x.long() * x.flip(0) >> 32).int())
    halves = torch.tensor([-2.5, -0.5, 0.5, 1.5])
    assert call("float2int_rn", halves, dtype=torch.int32).tolist() == [-2, 0, 0, 2]
    assert call("llroundf", halves, dtype=torch.int64).tolist() == [-3, -1, 1, 2]
    assert call("isnanf", halves.sqrt(), dtype=torch.int32).tolist() == [1, 1, 0, 0]


def test_only_the_documented_part_of_libdevice_is_missing():
    missing = set()
    for symbol in re.findall(r'"(__nv_\w+)"', Path(libdevice.__file__).read_text()):
        result = Value("%0", Type((), "f64" if symbol.startswith("__nv_d") else "f32"))
        op = Operation("tt.extern_elementwise", [], {"symbol": symbol}, [], [result])
        try:
            BUILDERS[op.name](op)
        except Unsupported:
            missing.add(symbol)
    assert {name for name in missing if not re.fullmatch(r"__nv_(d\w+|fmaf?)_r[duz]", name)} == {
        "__nv_rcp64h"
    }


def test_predicated_ptx():
    x = torch.linspace(-5, 100, 256)
    code = (
        "{ .reg .pred big; .reg .f32 t<2>; setp.gt.f32 big, $1, 20.; // softplus\\0A"
        "mul.f32 t0, $1, 0f3FB8AA3B; ex2.approx.ftz.f32 t1, t0; add.f32 t1, t1, 1.0;"
        "lg2.approx.f32 t0, t1; @!big mul.f32 $0, t0, 0.6931471805599453; @big mov.b32 $0, $1; }"
    )
    torch.testing.assert_close(ptx(code, x), torch.nn.functional.softplus(x))


def test_ptx_conversions():
    x = samples(torch.float32, 0)
    assert_same_bits(ptx("cvt.rn.bf16.f32 $0, $1;", x, dtype=torch.bfloat16), x.bfloat16())
    fp8 = ptx("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", x, dtype=torch.float8_e4m3fn, pack=2)
    assert_same_bits(fp8, x.clamp(-448, 448).to(fp8.dtype))
    ties = torch.tensor([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, 2.5])
    assert ptx("cvt.rna.tf32.f32 $0, $1;", ties).tolist() == [1 + 2**-10, -1 - 2**-10, 1, 2.5]
    assert ptx("cvt.rni.s32.f32 $0, $1;", ties, dtype=torch.int32).tolist() == [1, -1, 1, 2]
    assert ptx("mul.ftz.f32 $0, $1, 1.0;", torch.tensor([1e-40, 1e-30])).ne(0).tolist() == [
        False,
        True,
    ]


def test_packed_ptx():
    a, b = samples(torch.float16, 0), samples(torch.float16, 1)
    assert_same_bits(ptx("mul.rn.f16x2 $0, $1, $2;", a, b, pack=2), a * b)
    x = samples(torch.int8, 0)
    swap = "{ .reg .b8 p<4>; mov.b32 {p0, p1, p2, p3}, $1; mov.b32 $0, {p1, p0, p3, p2}; }"
    for code in (swap, "prmt.b32 $0, $1, 0, 0x2301;"):
        assert ptx(code, x, pack=4).equal(x.view(-1, 2).flip(1).flatten())
    assert ptx("lop3.b32 $0, $1, 0x0f0f0f0f, 0x40404040, 0xea;", x, pack=4).equal(x & 15 | 64)


@pytest.mark.parametrize(
    "code",
    [
        "shfl.sync.bfly.b32 $0, $1, 1, 31, -1",
        "mov.u32 $0, %laneid",
        "add.rz.f32 $0, $1, $1",
        "trap",
        "add.f32 $0",
    ],
)
def test_other_ptx_is_refused_by_name_and_line(code):
    with pytest.raises(Unsupported, match=f"one.py:7: the inline PTX `{re.escape(code)}`"):
        ptx(f"{code};", torch.ones(4))


def test_unknown_operations_and_functions_are_refused_by_name_and_line():
    with pytest.raises(Unsupported, match=r"one.py:7: the operation tt.teleport"):
        apply("tt.teleport", torch.ones(4))
    with pytest.raises(Unsupported, match=r"one.py:7: the external function __nv_guess"):
        call("guess", torch.ones(4))
