import ast

import pytest
from locations import INPUTS
from projects import TRITON, elementwise, kernelgauge, ops_in, write

from kernelgauge.tools.mutate.faults import Planted
from kernelgauge.tools.mutate.mutants import mutants_of

SAMPLE = INPUTS / "formats/mutate-v1.json"
SOURCE = """\
def kernel(x_ptr, y_ptr, x_stride, y_stride, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)  # café
    é = tl.load(x_ptr + at * x_stride,
                mask=at < n, other=0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(y_ptr + at * y_stride,
             é - tl.sum(é, 0), at < n)
"""

DECLARE = """
import kernelgauge as kg
for name, top in (("narrow", 40), ("wide", 200)):
    kg.op(name=name, kernel=double, reference=lambda x: x + x, params={"n": kg.size(1, top)},
          dtypes=["float32"])(lambda make, n: {"x": make.tensor(n)})
"""

OPTIONAL = """
import kernelgauge as kg

@triton.jit
def _scale(x_ptr, y_ptr, n, NEGATE: tl.constexpr):
    x = tl.load(x_ptr)
    while n > 0:
        n -= 1
    if NEGATE:
        x = -x
    tl.store(y_ptr, x)

def scale(x, negate=False):
    y = torch.empty_like(x)
    _scale[(1,)](x, y, 3, negate)
    return y

@kg.op(kernel=scale, reference=lambda x: x, dtypes=["float32"])
def plain(make):
    return {"x": make.tensor(1)}

@kg.op(kernel=scale, reference=lambda x: -x, dtypes=["float32"])
def wrong(make):
    return {"x": make.tensor(1)}

@kg.op(kernel=torch.neg, reference=lambda input: -input, dtypes=["float32"])
def no_triton(make):
    return {"input": make.tensor(1)}
"""

SHARED = """
import kernelgauge as kg

@triton.jit
def _shift(x_ptr, y_ptr, n, OTHER_OP: tl.constexpr):
    x = tl.load(x_ptr)
    if OTHER_OP:
        if n > 4:
            x = -x
    tl.store(y_ptr, x)

def copy(x):
    y = torch.empty_like(x)
    _shift[(1,)](x, y, 3, False)
    return y

@kg.op(kernel=copy, reference=lambda x: x, dtypes=["float32"])
def shared(make):
    return {"x": make.tensor(1)}
"""


def test_every_sort_of_fault_is_planted_and_no_line_moves():
    mutants = list(mutants_of(SOURCE))
    assert {mutant.fault for mutant in mutants} == set(Planted)
    assert len({mutant.text for mutant in mutants} - {SOURCE}) == len(mutants)
    for mutant in mutants:
        starts = [statement.lineno for statement in ast.parse(mutant.text).body[0].body]
        assert starts == [2, 3, 5, 6]
    assert not any("arange(1" in mutant.text or "sum(é, (1))" in mutant.text for mutant in mutants)


@pytest.mark.slow
def test_a_declaration_that_never_needs_a_second_program_is_told_so(tmp_path):
    write(tmp_path, {"ops.py": (text := elementwise("double", "x * 2") + DECLARE)})
    code, output = kernelgauge(tmp_path, "mutate", "ops.py", "--json", "m.json", "--fail-under=85")
    narrow, wide = ops_in(tmp_path / "m.json").values()
    [missed] = [survivor for survivor in narrow["survivors"] if "* BLOCK ->" in survivor["change"]]
    assert missed["source"] == f"{tmp_path}/ops.py:8"
    assert "one program along axis 0" in missed["hint"] in output
    assert not any("program_id" in survivor["change"] for survivor in wide["survivors"])
    assert wide["mutants"] - wide["killed"] == len(wide["survivors"]) < 2 < wide["killed"]
    assert code == 1
    assert narrow.keys() >= (sample := ops_in(SAMPLE)["softmax"]).keys()
    assert missed.keys() >= sample["survivors"][0].keys()
    assert (tmp_path / "ops.py").read_text() == text


@pytest.mark.slow
def test_an_option_that_is_never_varied_a_failing_op_and_one_with_no_kernel(tmp_path):
    write(tmp_path, {"ops.py": TRITON + OPTIONAL})
    code, output = kernelgauge(tmp_path, "mutate", "ops.py", "--json", "m.json", "--examples=4")
    ops = ops_in(tmp_path / "m.json")
    hints = {survivor["change"]: survivor["hint"] for survivor in ops["plain"]["survivors"]}
    assert "never varies negate" in hints["operator swapped: -x -> x"]
    assert "its check does not pass (failed)" in ops["wrong"]["problem"] in output
    assert "launches no Triton kernel" in ops["no_triton"]["problem"]
    assert code == 1


@pytest.mark.slow
def test_no_size_reaches_a_branch_inside_one_that_the_op_never_takes(tmp_path):
    write(tmp_path, {"ops.py": TRITON + SHARED})
    kernelgauge(tmp_path, "mutate", "ops.py", "--json", "m.json", "--examples=4")
    [result] = ops_in(tmp_path / "m.json").values()
    assert result["killed"] > 0
    assert not result["survivors"]
    assert len(result["never_compiled"]) == 2
