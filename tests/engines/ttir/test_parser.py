import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgauge.engines.ttir.ir import Bits, ParseError, Type, parse
from kernelgauge.model.findings import SourceLine

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

SAMPLE = """\
error: a diagnostic comes first
#loc = loc("/app/kernel.py":3:0)
"builtin.module"() ({
  "tt.func"() <{function_type = (i32) -> (), sym_name = "k", sym_visibility = "public"}> ({
  ^bb0(%n: i32 loc("n"(#loc))):
    "cf.br"()[^bb2] : () -> () loc(#loc)
  ^bb1:  // pred: ^bb2
    "tt.return"(%pair#1) : (f32) -> () loc(#loc4)
  ^bb2:  // pred: ^bb0
    %pair:2 = "scf.if"(%n) ({
      %x = "arith.constant"() <{value = 0xFF800000 : f32}> : () -> f32 loc(unknown)
      "scf.yield"(%n, %x) : (i32, f32) -> () loc(#loc)
    }, {
      %x = "arith.constant"() <{value = 1.500000e+00 : f32}> : () -> f32 loc(#loc1)
      "scf.yield"(%n, %x) : (i32, f32) -> () loc(#loc)
    }) {tt.flatten} : (i1) -> (i32, f32) loc(#loc3)
    "cf.br"()[^bb1] : () -> () loc(#loc)
  }) {noinline = false} : () -> () loc(#loc)
  "tt.func"() <{function_type = () -> (), sym_name = "empty", sym_visibility = "private"}> ({
  ^bb0:
  }) : () -> () loc(#loc)
}) : () -> () loc(#loc)
#loc1 = loc("/lib/triton/language/standard.py":9:1)
#loc2 = loc("/app/helper.py":20:4 to :9)
#loc3 = loc(callsite(#loc1 at #loc4))
#loc4 = loc(callsite("total"(#loc2) at #loc))
"""


def test_blocks_regions_and_scopes():
    module = parse(SAMPLE)
    assert list(module.functions) == ["k"]
    first, last, middle = module.entry.regions[0]
    branch = middle.operations[0]
    assert first.operations[0].successors == [middle.label]
    assert last.operations[0].operands == [branch.results[1]]
    assert branch.attributes == {"tt.flatten": True}
    yielded = [region[0].operations[-1].operands[1] for region in branch.regions]
    assert [value.op.attributes["value"] for value in yielded] == [Bits(0xFF800000), 1.5]


def test_a_copy_is_wired_alike_and_shares_nothing_that_a_rewrite_changes():
    def outline(module):
        ops = list(module.entry.walk())
        makers = [[value.op and ops.index(value.op) for value in op.operands] for op in ops]
        return [(op.name, op.attributes.copy(), op.successors, op.source) for op in ops], makers

    module = parse(SAMPLE)
    before, copy = outline(module), module.copy()
    assert outline(copy) == before
    for op in copy.entry.walk():
        op.attributes["changed"] = True
        for value in op.operands:
            value.op = None
    assert outline(module) == before


def test_the_source_is_the_innermost_frame_outside_triton():
    branch = parse(SAMPLE).entry.regions[0][2].operations[0]
    assert branch.source == SourceLine("/app/helper.py", 20)
    assert [region[0].operations[0].source for region in branch.regions] == [None, None]


def quoted(text):
    plain = {byte for byte in range(32, 127) if byte not in b'"\\'}
    return '"' + "".join(chr(b) if b in plain else f"\\{b:02X}" for b in text.encode()) + '"'


def listed(items):
    return ", ".join(text for text, _ in items), [value for _, value in items]


def in_hex(x):
    (pattern,) = struct.unpack("Q", struct.pack("d", x))
    return f"0x{pattern:016X} : f64", Bits(pattern)


integers = st.integers(-(2**63), 2**63 - 1)
texts = st.text() | st.text('"\\{}<>(),:%#=^ ->loc(\n')
attributes = st.recursive(
    st.one_of(
        integers.map(lambda n: (f"{n} : i64", n)),
        st.floats(allow_nan=False, allow_infinity=False).map(lambda x: (f"{x:.17e} : f64", x)),
        st.floats().map(in_hex),
        st.booleans().map(lambda flag: (str(flag).lower(), flag)),
        texts.map(lambda text: (quoted(text), text)),
        texts.map(lambda text: ("@" + quoted(text), text)),
        st.lists(integers, min_size=1).map(lambda ns: (f"array<i64: {str(ns)[1:-1]}>", ns)),
        st.lists(integers).map(lambda ns: (f"dense<{ns}> : tensor<{len(ns)}xi64>", ns)),
        st.sampled_from(["#arith.overflow<nsw, nuw>", "(i32, f32) -> ()"]).map(lambda t: (t, t)),
    ),
    lambda inner: st.lists(inner, max_size=3).map(listed).map(lambda p: (f"[{p[0]}]", p[1])),
    max_leaves=5,
)


@st.composite
def types(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4096), max_size=4)))
    element = draw(st.sampled_from(["i1", "i64", "bf16", "f8E4M3FN", "index"]))
    is_pointer = draw(st.booleans())
    text = f"!tt.ptr<{element}>" if is_pointer else element
    if shape:
        text = f"tensor<{''.join(f'{n}x' for n in shape)}{text}>"
    return text, Type(shape, "ptr", element) if is_pointer else Type(shape, element)


@seeded
@given(
    st.lists(attributes, max_size=4),
    st.lists(types(), min_size=1, max_size=3),
    texts,
    st.integers(1),
    st.booleans(),
)
def test_a_printed_operation_reads_back(entries, results, file, line, nests):
    dictionary = ", ".join(f"a{at} = {text}" for at, (text, _) in enumerate(entries))
    printed, expected_types = listed(results)
    names, returned = (
        (f"%r:{len(results)}", f"({printed})") if len(results) > 1 else ("%r", printed)
    )
    regions = " ({\n}, {\n})" * nests
    location = f"loc({quoted(file)}:{line}:1)"
    op = f'{names} = "x.y"(%n) <{{{dictionary}}}>{regions} : (i32) -> {returned} {location}'
    anchor = '    "cf.br"()[^bb2]'
    block = parse(SAMPLE.replace(anchor, f"{op}\n{anchor}")).entry.regions[0][0]
    parsed = block.operations[0]
    assert list(parsed.attributes.values()) == [value for _, value in entries]
    assert [value.type for value in parsed.results] == expected_types
    assert (parsed.operands, len(parsed.regions)) == (block.arguments, 2 * nests)
    assert parsed.source == SourceLine(file, line)


@settings(seeded, max_examples=600)
@given(
    st.integers(0, len(SAMPLE)), st.integers(0, 40), st.text('"\\{}<>()[],:%#=^x0 \n', max_size=4)
)
def test_damaged_text_raises_nothing_but_a_parse_error(start, length, patch):
    with contextlib.suppress(ParseError):
        parse(SAMPLE[:start] + patch + SAMPLE[start + length :])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("module {\n}", "no module in MLIR's generic form"),
        (SAMPLE[: SAMPLE.index("  ^bb2:")], "ends inside a region"),
        (SAMPLE.replace("%pair#1", "%lost"), "uses %lost and never defines it"),
        (SAMPLE.replace("%pair:2", "%pair"), "line 16"),
    ],
    ids=["custom form", "cut short", "undefined value", "too few results"],
)
def test_errors_say_what_is_wrong(text, complaint):
    with pytest.raises(ParseError, match=complaint):
        parse(text)
