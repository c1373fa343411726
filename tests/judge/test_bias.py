"""With no exact run, errors that do not average out are found within the noise allowance."""

import runpy

import pytest
import torch
from checking import cli, declare, load, search, write_ops

import kernelgauge as kg
from kernelgauge.judge.bias.check import BiasCheck
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.runs import NoExactRun

pytestmark = pytest.mark.usefixtures("in_tmp")

BF16 = torch.bfloat16


@pytest.fixture
def no_exact_run(monkeypatch):
    def refuse(*_):
        raise NoExactRun("the test forbids it")

    monkeypatch.setattr(ExactRuns, "first", refuse)
    monkeypatch.setattr("kernelgauge.check.failures.shrink._MOST_TRIALS", 0)


def rows(make, rows, cols):
    return {"x": make.tensor(rows, cols)}


def norm(x, factor=1.0, offset=0.0):
    return (torch.layer_norm(x.float(), x.shape[-1:]) * factor + offset).to(x.dtype)


@pytest.mark.usefixtures("no_exact_run")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"factor": 1.005}, r"0\.\d\d% too large"),
        ({"factor": 0.995}, r"0\.\d\d% too small"),
        ({"offset": 0.006}, "too high"),
    ],
)
def test_half_a_percent_is_caught_in_a_thousand_elements(change, words, monkeypatch):
    inputs = {"x": torch.randn(10, 100, generator=torch.Generator().manual_seed(0)).to(BF16)}
    kg.assert_matches(lambda x: norm(x), lambda x: norm(x), inputs)
    with pytest.raises(AssertionError, match=words):
        kg.assert_matches(lambda x: norm(x, **change), lambda x: norm(x), inputs)
    monkeypatch.setattr(BiasCheck, "failure", lambda *_: None)
    kg.assert_matches(lambda x: norm(x, **change), lambda x: norm(x), inputs)


@pytest.mark.usefixtures("no_exact_run")
def test_a_loss_is_tested_over_cases():
    def loss(x, factor=1.0):
        return (x.float().square().mean() * factor).to(x.dtype)

    right = declare(lambda x: loss(x), lambda x: loss(x))
    wrong = declare(lambda x: loss(x, 1.01), lambda x: loss(x))
    assert search(right, BF16, examples=40).status == "passed"
    assert "cases of these sizes" in search(wrong, BF16).failures[0].finding.message


def rms_scale(x):
    return (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.usefixtures("no_exact_run")
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: x * rms_scale(x).to(x.dtype), lambda x: (x * rms_scale(x)).to(x.dtype)),
        (lambda x: x * x.new_tensor(0.502), lambda x: x * 0.502),
    ],
    ids=["a row's statistic", "a constant"],
)
def test_a_rounding_that_all_elements_share_is_no_bias(kernel, reference, dtype):
    params = {"rows": kg.size(1, 2), "cols": kg.size(100, 1000)}
    op = declare(kernel, reference, rows, params=params)
    assert search(op, dtype, examples=30).status == "passed"


OP = """
def kernel(x):
    return torch.from_numpy(x.float().numpy() * {}).to(x.dtype)

@kg.op(kernel=kernel, reference=lambda x: x * 3, dtypes=["bfloat16"], devices=["cpu"])
def triple(make):
    return {{"x": make.tensor(1000)}}
"""


def test_an_exported_script_shows_a_bias_and_its_mending(in_tmp):
    file = write_ops(in_tmp / "biased.py", OP.format(3.015))
    code, _ = cli("repro", search(load(file), BF16).failures[0].bundle, "--export", "s.py")
    assert code == 1
    with pytest.raises(AssertionError, match="do not average out"):
        runpy.run_path("s.py", run_name="__main__")
    write_ops(file, OP.format(3))
    runpy.run_path("s.py", run_name="__main__")
