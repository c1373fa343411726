"""Whole checks of ops that are for the MI300X."""

import pytest
from checking import declare, kinds, load, search
from locations import INPUTS

import kernelgauge as kg
from kernelgauge.bench.costs import count_costs
from kernelgauge.bench.plan import BenchSettings
from kernelgauge.bench.planning import plan_op
from kernelgauge.check.jobs.planning import parts_of
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.sizes import edges
from kernelgauge.model.op import OpRef
from kernelgauge.reports.store.schema import Cost
from kernelgauge.tools.changed.fingerprint import InDoubt
from kernelgauge.tools.changed.rehearsal import rehearse
from kernelgauge.workers import modules, targets
from kernelgauge.workers.catalog import OpSummary

pytestmark = pytest.mark.usefixtures("in_tmp")

OPS = INPUTS / "emulator/amd_ops.py"
BRIEFLY = {"gpu": "mi300x", "examples": 12, "probes": False, "workloads": False, "goes_on": False}


@pytest.mark.parametrize("name", ["triple", "quantise_e4m3", "quantise_e5m2", "product"])
def test_broken_fails_and_fixed_passes(name, monkeypatch):
    monkeypatch.setattr("kernelgauge.check.failures.shrink._MOST_TRIALS", 2)
    assert kinds(search(load(f"{OPS}::{name}_broken"), **BRIEFLY)) == ["mismatch"]
    assert search(load(f"{OPS}::{name}_fixed"), **BRIEFLY).status == "passed"


@pytest.mark.parametrize(
    ("machine", "engines"),
    [
        ({}, [("cpu", "mi300x")]),
        ({"device": "cuda", "arch": "sm_90"}, [("cpu", "mi300x")]),
        ({"device": "cuda", "arch": "gfx942"}, [("cpu", "mi300x"), ("cuda", "mi300x")]),
    ],
)
def test_an_op_for_it_alone_is_checked_on_every_machine(machine, engines):
    [ref] = targets.discover([f"{OPS}::triple_fixed"])
    [part] = parts_of(OpSummary.of(ref, modules.load(ref)), CheckSettings(**machine))
    assert sorted((job.settings.device, job.settings.gpu) for job in part.searches) == engines


def test_only_an_op_that_names_it_is_aimed_at_its_compute_units():
    params = {"n": kg.size(1, 1000)}
    named, plain = (declare(abs, abs, params=params, gpus=gpus) for gpus in (["mi300x"], None))
    assert set(edges(named.params["n"])) - set(edges(plain.params["n"])) == {303, 304, 305}


def test_bench_measures_for_the_card_that_is_asked_for():
    def planned(gpus, asked):
        op = declare(abs, abs, gpus=gpus, workloads=[{"n": 8}], dtypes=["float32"])
        cells, note = plan_op(OpRef("op", "ops.py"), op, BenchSettings(gpu=asked))
        return [cell.gpus for cell in cells] or note.message

    assert planned(None, "mi300x") == planned(["mi300x"], "") == [("mi300x",)]
    assert planned(["h100"], "mi300x") == "skipped: it is for h100 only"


def test_bench_does_not_hold_it_to_an_h100():
    op = load(f"{OPS}::triple_fixed")
    [cell], _ = plan_op(OpRef(op.name, str(OPS)), op, BenchSettings(sweeps=False))
    messages = []
    count_costs(op, cell, messages.append)
    assert messages and all(isinstance(message, Cost) for message in messages)


def test_no_change_is_ruled_out_by_modules_that_saw_another_makers_card():
    op = load(f"{OPS}::triple_fixed")
    assert next(rehearse(op, "cpu", "mi300x"))
    with pytest.raises(InDoubt, match="another maker"):
        next(rehearse(op, "cpu", "h100"))


@pytest.mark.slow
def test_pytest_imports_its_module_as_on_rocm(pytester):
    result = pytester.runpytest_subprocess(OPS, "-k", "rocm_branch_broken", "--kg-examples", "2")
    result.stdout.fnmatch_lines(["*mismatch*", "*1 failed*"])
