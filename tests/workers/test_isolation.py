"""A process that is lost costs one case, one file or one subject, and is reported as what it is."""

import json
import os
from xml.etree import ElementTree

import pytest
import torch
from checking import cli, declare, kinds, search, write_ops

from kernelgauge.trial.platform import Platform
from kernelgauge.workers import pool

pytestmark = pytest.mark.usefixtures("in_tmp")

OP = """
kg.op(
    name="same",
    kernel={},
    reference=lambda x: x * 2,
    params={{"n": kg.size(1, 9)}},
    dtypes=["float32"],
    workloads=[{{"n": 64}}],
    baselines={{"rival": {}}},
)(lambda make, n: {{"x": make.tensor(n)}})
"""
GOOD = OP.format("lambda x: x + x", "lambda x: 2 * x")
QUICK_BENCH = ("--device", "cpu", "--arch", "none", "--processes", 1)


@pytest.mark.parametrize(
    "line", ["import no_such_thing", "def f(:", "os._exit(0)", "os.abort()", "raise SystemExit"]
)
def test_a_file_that_cannot_be_imported_costs_itself_alone(line, in_tmp):
    write_ops(in_tmp / "ops/bad.py", f"{line}\n{GOOD}")
    write_ops(in_tmp / "ops/good.py", GOOD)
    code, output = cli("check", "ops", "--examples", 3, "--json", "o.json", "--junit", "o.xml")
    ops = json.loads((in_tmp / "o.json").read_text())["ops"]
    assert (code, [op["status"] for op in ops]) == (2, ["error", "passed"])
    assert "bad.py" in ops[0]["errors"][0]
    assert "ERROR ops/bad.py" in output
    assert ElementTree.parse("o.xml").find("testsuite").get("errors") == "1"


@pytest.mark.parametrize("command", ["bench", "run", "list"])
def test_the_other_commands_go_on_past_such_a_file(command, in_tmp):
    write_ops(in_tmp / "bad.py", "import no_such_thing")
    write_ops(in_tmp / "good.py", GOOD)
    code, output = cli(command, "bad.py", "good.py", *(() if command == "list" else QUICK_BENCH))
    assert (code, "no_such_thing" in output, "same " in output) == (2, True, True)


def test_ops_of_one_name_are_told_apart_and_keep_their_own_helpers(in_tmp):
    for folder, name, factor in (("a", "right", 2), ("b", "wrong", 3)):
        write_ops(in_tmp / folder / "helper.py", f"def {name}(x): return x * {factor}")
        write_ops(in_tmp / folder / "ops.py", f"from helper import {name}" + OP.format(name, name))
    _, output = cli("check", ".", "--examples", 3, "--json", "o.json", "--junit", "o.xml")
    assert ("PASSED a/ops::same" in output, "FAILED b/ops::same" in output) == (True, True)
    ops = json.loads((in_tmp / "o.json").read_text())["ops"]
    assert [(op["name"], op["label"]) for op in ops] == [("same", f"{f}/ops::same") for f in "ab"]
    names = [case.get("name") for case in ElementTree.parse("o.xml").iter("testcase")]
    assert names == ["a/ops::same[float32]", "b/ops::same[float32]"]
    assert "b/ops::same" in cli("check", ".", "--shard", "2/2")[1]


def test_a_baseline_that_crashes_says_nothing_against_the_kernel(in_tmp):
    file = write_ops(in_tmp / "ops.py", OP.format("lambda x: x + x", "lambda x: os.abort()"))
    code, output = cli("bench", file, *QUICK_BENCH)
    assert (code, "rival was not timed" in output, "wall time" in output) == (0, True, True)


def test_a_crash_in_the_reference_is_not_the_kernels(in_tmp):
    text = GOOD.replace("lambda x: x * 2", "lambda x: os.abort()")
    file = write_ops(in_tmp / "ops.py", text)
    assert [cli("check", file)[0], cli("bench", file, *QUICK_BENCH)[0]] == [3, 3]


def test_repro_does_not_take_an_exit_for_a_pass(in_tmp):
    cli("check", write_ops(in_tmp / "ops.py", OP.format("abs", "abs")), "--bundles", "b")
    write_ops(in_tmp / "ops.py", OP.format("lambda x: os._exit(0)", "abs"))
    code, output = cli("repro", next((in_tmp / "b").iterdir()), "--device", "cpu")
    assert (code, "crash: the kernel crashed" in output) == (1, True)


@pytest.fixture
def poisonous(monkeypatch):
    """A kernel after which every wait for the device raises, as after an illegal access."""
    poisoned = set()

    def synchronize(self):
        if os.getpid() in poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Platform, "synchronize", synchronize)
    monkeypatch.setattr(pool, "_context", lambda start, real=pool._context: real(pool.Start.FORK))
    monkeypatch.setattr(torch, "poison", lambda x: poisoned.add(os.getpid()), raising=False)
    return torch.poison


def test_a_lost_cuda_context_is_a_crash_in_this_process(poisonous):
    assert kinds(search(declare(poisonous, lambda x: x))) == ["crash"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers must be forks")
def test_a_lost_cuda_context_is_a_crash_in_every_command(poisonous, in_tmp):
    file = write_ops(in_tmp / "ops.py", OP.format("torch.poison", "abs"))
    outcomes = [cli("check", file, "--bundles", "b"), cli("bench", file, *QUICK_BENCH)]
    outcomes.append(cli("repro", next((in_tmp / "b").iterdir())))
    for code, output in outcomes:
        assert (code, "the kernel crashed: the CUDA context is unusable" in output) == (1, True)
