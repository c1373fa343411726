"""The PTX parser, on text in the styles of nvcc and of Triton."""

import random
import re

import pytest

from kernelgauge.engines.ptx.syntax import (
    DebugLocation,
    FloatLiteral,
    IntegerLiteral,
    MemoryOperand,
    OperandGroup,
    PtxSyntaxError,
    Symbol,
    Variable,
    parse,
)

HEADER = ".version 9.0\n.target sm_80, debug\n.address_size 64\n"
TEXT = (
    HEADER
    + r"""
.extern .func  (.param .b32 func_retval0) __nv_expf
(
    .param .b32 __nv_expf_param_0
)
;
.extern .func __assertfail(.param .b64 a) .noreturn;
.global .align 1 .b8 $str[3] = {104, 105};
.global .attribute(.managed) .align 8 .u64 table[2] = {generic($str)+1, 0};
.global .align 1 .b8 packed[2] = {0XFF(generic($str)), 0XFF00(generic($str))};
.const .align 4 .f32 weights[2][2] = {{0f3F800000, -1.5}, {0f00000000, 2e1}};
.extern .shared .align 16 .b8 dynamic[];
/* A comment with a brace: {
*/
.visible .entry scale(
    .param .u64 .ptr .global .align 1 scale_param_0,
    .param .align 8 .b8 scale_param_1[24]
)
.maxntid 256, 1, 1
.minnctapersm 2
{
    .reg .pred %p<2>;
    .reg .b32 %r<5>, spare;
    .shared .align 4 .b8 tile[128];
    .loc 1 10 3
    .loc 2 20 5, function_name $L__info_string0, inlined_at 1 10 3
    .loc 2 30 7, function_name $L__info_string1+4, inlined_at 2 20 5
    @!%p1 ld.global.L2::128B.v2.b32 { %r1, _ }, [ %r2 + -8 ]; // a comment; with a brace }
    .loc 1 0 3
    {.reg.b16 low,high;
     mov.b32 {low,high}, %r1;
     bra DONE;
     DONE: }
    { .reg .b16 low; mov.b16 low, 0x3F80U; }
$L__BB0_1:
    .pragma "nounroll";
    shfl.sync.bfly.b32 %r3|%p1, %tid.x, WARP_SZ, 017, -1;
    { // callseq 0, 0
    .param .b32 param0;
    .param .b32 retval0;
    call.uni (retval0),
    __nv_expf,
    (
    param0
    );
    }
    targets: .branchtargets $L__BB0_1, END;
    mov.u32 %r4, tile+16;
END:
}
.file 1 "/home/\303\251//a.cu"
.file 2 "b.h", 0, 0
.section .debug_str
{
$L__info_string0:
.b8 95,90
}
"""
)


def body_of(statements):
    return parse(f"{HEADER}.entry k() {{\n{statements}\n}}").functions["k"].body


def test_what_lies_outside_functions():
    module = parse(TEXT)
    assert (module.version, module.target, module.address_size) == ("9.0", "sm_80", 64)
    assert module.files == {1: "/home/é//a.cu", 2: "b.h"}
    variables = module.variables
    assert variables["$str"].initial == (IntegerLiteral(104), IntegerLiteral(105))
    assert variables["table"].initial[0] == Symbol("$str", offset=1, is_generic=True)
    assert [value.byte for value in variables["packed"].initial] == [0, 1]
    assert variables["weights"].size == 16
    assert variables["weights"].initial[:2] == (
        FloatLiteral(0x3F800000, 4),
        FloatLiteral(0xBFF8 << 48, 8),
    )
    assert variables["dynamic"] == Variable("dynamic", "shared", "b8", 0, 16, is_extern=True)


def test_the_heads_of_functions():
    functions = parse(TEXT).functions
    assert functions["__nv_expf"].body is None
    assert [result.size for result in functions["__nv_expf"].results] == [4]
    kernel = functions["scale"]
    assert kernel.is_kernel
    assert [(p.space, p.size, p.alignment) for p in kernel.parameters] == [
        ("param", 8, 8),
        ("param", 24, 8),
    ]
    assert kernel.directives == {"maxntid": (256, 1, 1), "minnctapersm": (2,)}


def test_operands():
    load, *_, shuffle, call, move = parse(TEXT).functions["scale"].body.statements
    assert load.modifiers == ("global", "L2::128B", "v2", "b32")
    assert load.guard == Symbol("%p1", negated=True)
    assert load.operands == (
        OperandGroup("{", (Symbol("%r1"), Symbol("_"))),
        MemoryOperand("%r2", -8),
    )
    assert shuffle.operands == (
        OperandGroup("|", (Symbol("%r3"), Symbol("%p1"))),
        Symbol("%tid.x"),
        *map(IntegerLiteral, (32, 15, -1)),
    )
    assert call.operands[1:] == (Symbol("__nv_expf"), OperandGroup("(", (Symbol("param0#3"),)))
    assert move.operands[1] == Symbol("tile", offset=16)


def test_names_of_inner_scopes_are_made_unique():
    body = parse(TEXT).functions["scale"].body
    assert {"low#1": "b16", "low#2": "b16", "%r1": "b32"}.items() <= body.registers.items()
    assert "spare" not in body.registers
    assert body.statements[2].operands == (Symbol("DONE#1"),)
    assert (body.labels["DONE#1"], body.labels["END"]) == (3, len(body.statements))
    assert body.branch_targets == {"targets": ("$L__BB0_1", "END")}
    assert set(body.variables) == {"tile", "param0#3", "retval0#3"}


def test_a_location_has_every_call_that_it_was_inlined_at():
    first, second, *_ = parse(TEXT).functions["scale"].body.statements
    assert first.location == DebugLocation(
        2, 30, 7, DebugLocation(2, 20, 5, DebugLocation(1, 10, 3))
    )
    assert second.location == DebugLocation(1, 0, 3)


def test_a_body_is_parsed_on_first_use_and_its_error_has_the_line():
    module = parse(f"{HEADER}.entry k() {{\n ret;\n add.s32 %r1, [%r2, 1;\n}}")
    with pytest.raises(PtxSyntaxError, match="line 6 of the PTX: a bracket is not closed"):
        _ = module.functions["k"].body


@pytest.mark.parametrize(
    "statements",
    [
        "mov.b32 %r1, 09;",
        "mov.b32 %r1, " + "9" * 5000 + ";",
        "mov.b32 %r1, " + "9*" * 5000 + "9;",
        "mov.b32 %r1, " + "(" * 5000 + ")" * 5000 + ";",
        "mov.b32 %r1, " + "a|" * 5000 + "a;",
        "mov.b32 %r1,, 2;",
        "@WARP_SZ ret;",
        "{" * 5000 + "}" * 5000,
        "A: A: ret;",
        ".shared .align 3 .b8 x[4];",
        ".shared .b8 x[-4];",
        ".shared .b8 x[1] = {1, 2};",
        ".shared .u64 x = " + "generic(" * 5000 + "y" + ")" * 5000 + ";",
        "ret",
    ],
    ids=lambda text: text[:24],
)
def test_bad_statements_get_the_error(statements):
    with pytest.raises(PtxSyntaxError):
        body_of(statements)


def test_a_call_that_is_inlined_at_itself_stays_shallow():
    body = body_of(".loc 1 1 1, function_name f, inlined_at 1 1 1\n" * 5000 + "ret;")
    assert len({body.statements[0].location}) == 1


def test_mangled_text_is_parsed_or_gets_the_error():
    rng = random.Random(0)
    tokens = re.findall(r"\w+|\s+|.", TEXT)
    extras = [*'{}[]()|,;:@!"\\<>=-+*\0²é', "/*", "//", ".loc", ".entry", "9" * 50, "0x", "1e999"]
    refused = 0
    for _ in range(1500):
        mangled = list(tokens)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(mangled))
            inserted = rng.choices(rng.choice([tokens, extras]), k=rng.randint(0, 2))
            mangled[at : at + rng.choice([0, 1, 1, 9])] = inserted
        try:
            for function in parse("".join(mangled)).functions.values():
                _ = function.body
        except PtxSyntaxError:
            refused += 1
    assert 500 < refused < 1400
