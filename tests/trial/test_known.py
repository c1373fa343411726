"""`kg.known` covers what it names and nothing else, wherever the finding comes from."""

import json

import pytest
import torch
from checking import cli, declare, kinds, search, write_ops
from locations import INPUTS

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")

VERDICTS = INPUTS / "verdicts"
QUICK_BENCH = ("--device", "cpu", "--arch", "none", "--processes", 1)


def with_grad(make, n):
    return {"x": make.tensor(n, grad=True, low=-100, high=100)}


class RaisesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        raise RuntimeError("not written yet")


def last_unwritten(y):
    out = torch.empty_like(y)
    out[:-1] = y[:-1]
    return out


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("dtype", torch.Tensor.double),
        ("dtype", torch.Tensor.half),
        ("shape", lambda y: y[None]),
        ("exception", RaisesInBackward.apply),
        ("uninitialized", last_unwritten),
    ],
)
def test_a_known_finding_hides_no_wrong_values(kind, fault):
    def outcome(factor):
        options = {"known": [kg.known("a reason", kind=kind)]}
        options |= {} if kind == "uninitialized" else {"builder": with_grad}
        result = search(declare(lambda x: fault(x * factor), lambda x: x * 1.7, **options))
        return result.status, kinds(result)[:1]

    assert [outcome(1.7), outcome(1.75)] == [("known", []), ("failed", ["mismatch"])]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_known_dtype_hides_no_wrong_gradient(dtype):
    known = [kg.known("a reason", kind="dtype")]
    op = declare(lambda x: (x + x.detach()).to(dtype), lambda x: x * 2, with_grad, known=known)
    assert kinds(search(op)) == ["gradient"]


def test_a_known_fault_that_stops_the_kernel_is_counted():
    result = search(declare(lambda x: 1 / 0, lambda x: x * 2, known=[kg.known("a reason")]))
    assert "a known fault left no values to compare in 30 of 30 cases" in result.notes[0]


def test_assert_matches_gives_the_inputs_to_when():
    def check(n, when):
        known = [kg.known("a reason", when=when)]
        kg.assert_matches(lambda x: x * 3, lambda x: x * 2, {"x": torch.ones(n)}, known=known)

    check(9, lambda x: len(x) > 5)
    check(1, lambda rows: rows > 5)
    with pytest.raises(AssertionError, match="mismatch"):
        check(1, lambda x: len(x) > 5)


@pytest.mark.parametrize(
    ("name", "code"), [("wrong_behind_known", 1), ("partial_where", 0), ("known_grid", 0)]
)
def test_check_and_bench_agree(name, code):
    target = f"{VERDICTS}/one_verdict.py::{name}"
    assert cli("check", target, "--device", "cpu", "--examples", 8)[0] == code
    if not code:
        assert cli("bench", target, *QUICK_BENCH)[0] == code


def test_the_search_goes_on_past_a_known_crash(in_tmp):
    text = """
    def kernel(x, wrong_from):
        if len(x) in (3, 20):
            os.abort()
        return x * (3 if len(x) >= wrong_from else 2)

    for name, wrong_from, when in [
        ("only_crashes", 99, None),
        ("wrong_too", 11, None),
        ("crashes_elsewhere", 99, lambda n: n == 3),
    ]:
        kg.op(
            name=name,
            kernel=lambda x, wrong_from=wrong_from: kernel(x, wrong_from),
            reference=lambda x: x * 2,
            params={"n": kg.size(1, 20)},
            dtypes=["float32"],
            known=[kg.known("a reason", kind="crash", when=when)],
        )(lambda make, n: {"x": make.tensor(n)})
    """
    cli("check", write_ops(in_tmp / "ops.py", text), "--examples", 40, "--json", "out.json")
    ops = json.loads((in_tmp / "out.json").read_text())["ops"]
    assert [(op["status"], [one["kind"] for one in op["findings"]]) for op in ops] == [
        ("known", []),
        ("failed", ["mismatch"]),
        ("failed", ["crash"]),
    ]
    assert ops[0]["cases"] == 40


COMPILE_ONLY = """
import triton
import triton.language as tl

@triton.jit
def _double(x_ptr, out_ptr, n):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(out_ptr + at, x * 2, mask=at < n)
    if {faulty}:  # only Hopper and later have this type
        tl.store(out_ptr + at, x.to(tl.float8e4nv).to(tl.float32), mask=at < -n)

def double(x):
    out = torch.empty(len(x), device=x.device)
    _double[(1,)](x.contiguous(), out, len(x))
    return out

@kg.op(
    kernel=double,
    reference=lambda x: x * 2,
    params={{"n": kg.size(1, 64)}},
    dtypes=["float32"],
    workloads=[{{"n": 64}}],
    known=[kg.known("no fp8 on an A100", kind="compile")],
)
def op(make, n):
    return {{"x": make.tensor(n)}}
"""


def test_a_known_compile_error_of_another_card_is_stale_only_once_it_is_gone(in_tmp):
    options = ("--device", "cpu", "--examples", 3, "--arch", "sm_80", "--processes", 1)
    code, output = cli(
        "run", write_ops(in_tmp / "a.py", COMPILE_ONLY.format(faulty=True)), *options
    )
    assert (code, "KNOWN op" in output, "known compile: no fp8" in output) == (0, True, True)
    code, output = cli("check", write_ops(in_tmp / "b.py", COMPILE_ONLY.format(faulty=False)))
    assert (code, "stale_known" in output) == (1, True)
