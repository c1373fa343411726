"""Large elements excuse no small one that a formula loses, and chance cancellation is no fault."""

import json

import pytest
import torch
from checking import cli, declare, search, write_ops

import kernelgauge as kg
from kernelgauge.judge.precision.check import PrecisionCheck
from kernelgauge.judge.precision.small_elements import Losses

pytestmark = pytest.mark.usefixtures("in_tmp")

BF16 = torch.bfloat16


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def complement(x, label, dtype):
    return (label - x.float().sigmoid().to(dtype).float()).to(x.dtype)


def test_a_probability_that_is_rounded_before_its_label_is_subtracted(monkeypatch):
    inputs = {"x": torch.linspace(3, 6, 200).to(BF16), "label": (torch.arange(200) % 2).float()}
    pair = (
        lambda x, label: complement(x, label, BF16),
        lambda x, label: complement(x, label, torch.float32),
    )
    with pytest.raises(AssertionError, match="rounds to bfloat16"):
        kg.assert_matches(*pair, inputs)
    monkeypatch.setattr(Losses, "are_beyond_chance", lambda self: False)
    kg.assert_matches(*pair, inputs)


@pytest.mark.parametrize("large", [1e6, 1e8, 1e12])
def test_a_tail_that_is_taken_from_a_large_total(large):
    x = (normal(2, 64).abs() + 0.5) * torch.where(torch.arange(64) < 48, large, 1.0)
    with pytest.raises(AssertionError, match="only in columns"):
        kg.assert_matches(
            lambda x: x.sum(1, keepdim=True) - x.cumsum(1) + x,
            lambda x: x.flip(1).cumsum(1).flip(1),
            {"x": x},
        )


def rotated(a, b, cos, sin):
    return torch.stack([a * cos - b * sin, b * cos + a * sin])


def rotated_once(a, b, cos, sin):
    return rotated(a.float(), b.float(), cos, sin).to(a.dtype)


def test_inputs_that_happen_to_cancel_are_no_fault_of_the_formula(monkeypatch):
    names = ("a", "b", "cos", "sin")
    inputs = {name: (1.3 + normal(256, seed=at) / 100).to(BF16) for at, name in enumerate(names)}
    kg.assert_matches(rotated, rotated_once, inputs)
    monkeypatch.setattr(PrecisionCheck, "_persisting", lambda self, losses: losses.lost)
    with pytest.raises(AssertionError, match="this is rounding"):
        kg.assert_matches(rotated, rotated_once, inputs)


def test_the_kernels_own_roundings_explain_a_pass_with_no_noisy_run(monkeypatch):
    def fail(*_):
        raise AssertionError("the reference had a noisy run")

    monkeypatch.setattr("kernelgauge.judge.noise.check.noisy_run", fail)
    inputs = {
        name: normal(4096, seed=at).to(BF16) for at, name in enumerate(("a", "b", "cos", "sin"))
    }
    kg.assert_matches(rotated, rotated_once, inputs)


def test_a_narrow_sum_that_torch_keeps_in_memory(monkeypatch):
    def kernel(x, dtype):
        total = x.new_zeros(x.shape[1], dtype=dtype)
        for row in x:
            total += row
        return total.to(x.dtype)

    def op(dtype):
        return declare(
            lambda x: kernel(x, dtype),
            lambda x: x.sum(0),
            lambda make, n: {"x": make.tensor(n, 128)},
            params={"n": [48]},
        )

    monkeypatch.setattr("kernelgauge.check.failures.shrink._MOST_TRIALS", 0)
    assert (
        "accumulates in bfloat16" in search(op(BF16), BF16, examples=1).failures[0].finding.message
    )
    assert search(op(torch.float32), BF16, examples=4).status == "passed"


OP = """
def kernel(x):
    shifted = (x.float() + 6).to({})
    return (shifted.float() - 6).to(x.dtype)

@kg.op(kernel=kernel, reference=lambda x: x.clone(), params={{"n": kg.size(100, 200)}},
       dtypes=["bfloat16"])
def shift(make, n):
    return {{"x": make.tensor(n)}}
"""


@pytest.mark.parametrize(("dtype", "count"), [("x.dtype", 1), ("torch.float32", 0)])
def test_a_rounding_that_doubles_the_error_is_a_warning_with_its_line(dtype, count, in_tmp):
    file = write_ops(in_tmp / "shift.py", OP.format(dtype))
    code, output = cli("check", file, "--examples", 2, "--json", "out.json")
    [op] = json.loads((in_tmp / "out.json").read_text())["ops"]
    assert (code, len(op["warnings"]), output.count("  warning ")) == (0, count, count)
    for warning in op["warnings"]:
        line = int(warning["source"].rpartition(":")[2])
        assert "shifted =" in (in_tmp / "shift.py").read_text().splitlines()[line - 1]
        assert (warning["kind"], warning["bundle"]) == ("rounding", None)
    assert cli("check", file, "--examples", 2, "--strict")[0] == count
