"""Kernels that a blunter judge gets wrong."""

import re

import pytest
import torch
from checking import load, search
from locations import INPUTS

pytestmark = pytest.mark.usefixtures("in_tmp")

CASES = INPUTS / "judge"
CAUSES = {
    "chunked_scan_alarm": "logic",
    "float4_ties": "logic",
    "native_bias": None,
    "overflow_after_online_softmax": "rounding",
    "packed_codes": "logic",
    "rounded_probability": "rounding",
    "sum_in_memory": "rounding",
    "scaled_product_accumulator": "rounding",
    "scan_weight_grad_lost": "logic",
    "small_elements_unchecked": "logic",
    "two_masks_hide_scores": "logic",
}
SCANS = ("chunked_scan_alarm", "scan_weight_grad_lost")  # Their references take long.


@pytest.fixture(autouse=True)
def brief_shrinking(monkeypatch):
    monkeypatch.setattr("kernelgauge.check.failures.shrink._MOST_TRIALS", 4)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.long] if name in SCANS else []) for name in CAUSES],
)
def test_broken_fails_for_its_cause_and_fixed_passes(name):
    broken, fixed = (load(f"{CASES / name}.py::{op}") for op in ("broken", "fixed"))
    finding = search(broken, broken.dtypes[0], examples=54).failures[0].finding
    assert finding.cause == CAUSES[name]
    for number, line in enumerate((CASES / f"{name}.py").read_text().splitlines(), 1):
        if line.endswith("# the guilty line"):
            assert finding.source.line == number
            assert set(re.findall(r"\.py:(\d+)", finding.message)) == {str(number)}
    assert search(fixed, fixed.dtypes[0], examples=20).status == "passed"


def test_the_line_that_rounds_the_sum_is_named():
    file = CASES / "scaled_product_accumulator.py"
    [failure] = search(load(f"{file}::broken"), torch.bfloat16).failures
    assert "total.to(tl.bfloat16)" in file.read_text().splitlines()[failure.finding.source.line - 1]
    assert "accumulates in bfloat16" in failure.finding.message
