"""What a search owes, and what it refuses."""

import json

import pytest
import torch
from checking import cli, declare, double, search, write_ops
from locations import EXAMPLES
from projects import edit

import kernelgauge as kg
from kernelgauge.check.cases import budget
from kernelgauge.check.search import Search
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.schedule import SPECS
from kernelgauge.generate.sizes import edges
from kernelgauge.generate.values import VALUES

pytestmark = pytest.mark.usefixtures("in_tmp")

QUICKSTART = EXAMPLES / "quickstart.py"


def matrix(make, rows, cols, **_):
    return {"x": make.tensor(rows, cols)}


@pytest.mark.parametrize("seed", [0, 1])
def test_a_costly_op_still_gets_every_edge_size_choice_and_pairing(seed, monkeypatch):
    monkeypatch.setattr(budget, "_WORK", 1e-9)
    params = {"rows": kg.size(0, 40), "cols": kg.size(1, 3000), "mode": list(range(70))}
    op, trials = declare(lambda x: x + x, double, matrix, params=params), []
    settings = CheckSettings(seed=seed, probes=False)
    result = Search(op, torch.float32, settings, watch=lambda trial, _: trials.append(trial)).run()

    cases = [trial.sample.case for trial in trials]
    filled = [case for case in cases if case.params["rows"]]
    assert result.status == "passed"
    assert {case.params["rows"] for case in cases} >= set(edges(params["rows"]))
    assert {case.params["cols"] for case in filled} >= set(edges(params["cols"]))
    assert {case.params["mode"] for case in filled} == set(params["mode"])
    for at in range(SPECS):
        assert {case.specs[at % len(case.specs)].values for case in filled} == set(VALUES)


def test_ranges_beyond_the_cap_are_refused_before_a_large_case_is_built():
    built = []

    def builder(make, rows, cols):
        built.append(rows * cols)
        return matrix(make, rows, cols)

    params = {"rows": kg.size(1, 4096), "cols": kg.size(1, 16384)}
    result = search(declare(double, double, builder, params=params))
    assert "Lower the top of `cols` to 8,192" in result.error
    assert max(built) < 100


def test_a_large_intermediate_of_the_reference_counts():
    def outer(x):
        return (x[:, None] * x).sum(0)

    assert "`n`" in search(declare(outer, outer, params={"n": kg.size(1, 50000)})).error


@pytest.mark.slow
def test_a_search_that_is_cut_short_is_unchecked():
    code, output = cli("check", QUICKSTART, "--device=cpu", "--time-budget=0")
    assert code == 3 and "the time budget cut the search in float32 short" in output


OPS = """
@kg.op(kernel=lambda x: x * (3 if len(x) == 40 else 2), reference=lambda x: x * 2,
       params={"n": kg.size(1, 40)}, dtypes=["float32"])
def op(make, n):
    return {"x": make.tensor(n)}
"""


@pytest.mark.slow
def test_a_finding_is_fixed_only_once_its_own_case_has_passed(in_tmp):
    def night(out, *options):
        """Each has a report folder of its own, so only the history is carried over."""
        code, _ = cli(
            "run", "ops.py", "--device=cpu", "--history=history", f"--out={out}", *options
        )
        report = json.loads((in_tmp / out / "report.json").read_text())
        return code, [finding["state"] for finding in report["findings"]]

    ops = write_ops(in_tmp / "ops.py", OPS)
    assert night("first") == (1, ["new"])
    assert night("few", "--examples=1", "--seed=4") == (1, ["standing"])
    assert night("hurried", "--time-budget=0") == (1, ["standing"])
    edit(ops, "kg.size(1, 40)", "kg.size(1, 39)")
    assert night("narrowed", "--examples=4") == (0, [])
    edit(ops, "kg.size(1, 39)", "kg.size(1, 40)")
    assert night("widened", "--examples=4") == (1, ["new"])
    edit(ops, "3 if", "2 if")
    assert night("mended", "--examples=1") == (0, ["fixed"])
