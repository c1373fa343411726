"""Values at a workload's size."""

import json
from pathlib import Path

import pytest
import torch
from checking import cli, declare, kinds, search, write_ops

LARGE = 1 << 18


def with_grads(make, n):
    return {"x": make.tensor(n, grad=True), "gain": make.tensor(1, grad=True)}


def scaled(x, gain):
    return x * gain


def slips_when_large(x, gain):
    """Only the smaller gradient, and by 1%."""
    return x * (gain + (gain - gain.detach()) * 0.01 * (len(x) == LARGE))


def at_large(kernel, reference=scaled):
    return declare(kernel, reference, with_grads, workloads=[{"n": LARGE}])


def test_every_gradient_is_judged_there_and_the_bundle_replays(in_tmp):
    assert search(at_large(lambda x, gain: gain * x)).workloads.judged == 1
    result = search(at_large(slips_when_large))
    assert [(one.finding.subject, one.case) for one in result.failures] == [
        ("gain.grad", f"n={LARGE}")
    ]


def test_what_does_not_fit_is_cut_and_never_built(in_tmp):
    sizes = set()
    result = search(at_large(lambda x, gain: sizes.add(len(x)) or x * gain), memory_cap=0.01)
    assert result.workloads.sliced[0].cuts == (f"n up to {max(sizes):,} of {LARGE:,}",)
    assert max(sizes) == LARGE // 16


def test_the_cap_holds_where_the_size_cannot_be_foreseen(in_tmp):
    def hungry(x, gain):
        if len(x) == LARGE and bool(x.any()):
            torch.ones(1 << 30)
        return x * gain

    result = search(at_large(scaled, hungry), memory_cap=0.2)
    assert result.workloads.sliced[0].slices == (f"n={LARGE // 2}",)
    assert torch.empty(1 << 30).numel()  # the limit is lifted


@pytest.mark.parametrize("slip", [0, 1e-3])
def test_runs_that_are_not_kept_give_the_same_verdict(slip, monkeypatch, in_tmp):
    def kernel(x, gain):
        return torch.from_numpy(x.detach().numpy() * slip).to(x) + (x / 3) * (gain * 3)

    op = declare(kernel, scaled, with_grads, devices=["cpu"])
    kept = search(op, bundles=in_tmp / "a")
    monkeypatch.setattr("kernelgauge.judge.outputs._MANY_ELEMENTS", 0)
    dropped = search(op, bundles=in_tmp / "b")
    assert (kinds(kept), kept.margin) == (kinds(dropped), dropped.margin)
    assert bool(kinds(kept)) == bool(slip)


OPS = """
import triton, triton.language as tl

@triton.jit
def _double(x, out, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at % 65536, at < n) * 2, at < n)

def wraps(x):
    out = torch.empty_like(x)
    _double[(triton.cdiv(len(x), 1024),)](x, out, len(x))
    return out

def slips(x):
    return x * (2 if len(x) < 1000 else 2.02)

for kernel in (wraps, slips):
    @kg.op(kernel=kernel, reference=lambda x: x * 2, params={"n": kg.size(1, 100)},
           dtypes=["float32"], workloads=[{"n": 70_000}, {"n": 1 << 28}], name=kernel.__name__)
    def _(make, n):
        return {"x": make.tensor(n, contiguous=True)}
"""


def test_the_commands_judge_workloads_in_the_emulator_and_natively(in_tmp):
    write_ops(in_tmp / "ops.py", OPS)
    code, output = cli("check", "ops.py", "--examples=5", "--json=out.json")
    ops = json.loads(Path("out.json").read_text())["ops"]
    assert [op["findings"][0]["case"] for op in ops] == ["n=70000"] * 2, output
    assert cli("repro", ops[0]["findings"][0]["bundle"])[0] == 1

    code, output = cli("check", "ops.py::slips", "--examples=5", "--memory-cap=0.001")
    assert code == 1 and "a slice of the workload n=70000" in output

    code, output = cli("check", "ops.py::slips", "--examples=5", "--memory-cap=0")
    assert code == 3 and "n=70000, float32 were not judged: the memory cap is 0" in output

    code, output = cli("bench", "ops.py::wraps", "--workload=n=70000", "--arch=none")
    assert code == 1 and "not timed, as it is wrong" in output, output

    code, output = cli("bench", "ops.py::slips", "--workload=n=70000", "--processes=1")
    assert code == 1 and "not timed, as it is wrong" in output, output
