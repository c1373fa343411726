"""What users stored with earlier releases still works.

Each folder of `released/` is named for the commit that wrote its files, or that first read them, as
with the user's own code and the policy. None of them may be generated again or reformatted.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checking import cli, forget

from kernelgauge.reports import history_frame

RELEASED = Path(__file__).with_name("released")
FIXED = {"MENDED": "1", "FIXED": "1"}  # these switch off the faults in the user's code
KINDS = {
    "tail": "mismatch",
    "gradient": "gradient",
    "steps": "mismatch",
    "crash": "crash",
    "grid": "grid_limit",
    "scale_rows": "mismatch",
}


@pytest.fixture(autouse=True)
def project(in_tmp):
    """One project with the files of every release."""
    for release in RELEASED.iterdir():
        shutil.copytree(release, in_tmp, dirs_exist_ok=True)
    Path("captured.declaration").rename("captured.py")
    import_again()


def import_again():
    for name in ("user_ops.py", "captured.py", "mylib.py"):
        forget(Path(name))


@pytest.mark.parametrize("name", KINDS)
def test_a_bundle_fails_until_the_kernel_is_fixed(name, in_tmp, monkeypatch):
    [bundle] = (in_tmp / "bundles").glob(f"{name}-*.kgb")
    code, output = cli("repro", bundle, "--device", "cpu")
    assert (code, f"  {KINDS[name]}: " in output, "still fails" in output) == (1, True, True)
    for variable, value in FIXED.items():
        monkeypatch.setenv(variable, value)
    import_again()
    assert cli("repro", bundle, "--device", "cpu")[0] == 0


@pytest.mark.parametrize("name", ["tail", "gradient", "steps", "scale_rows"])
def test_an_exported_script_fails_until_the_kernel_is_fixed(name):
    command = [sys.executable, f"{name}.script"]
    failing = subprocess.run(command, capture_output=True, text=True)
    assert (failing.returncode, "elements are wrong" in failing.stderr) == (1, True)
    fixed = subprocess.run(command, capture_output=True, env=os.environ | FIXED)
    assert (fixed.returncode, fixed.stdout) == (0, b"It passes.\n")


def test_a_captured_declaration_fails_until_the_kernel_is_fixed(monkeypatch):
    command = ("check", "captured.py", "--device", "cpu", "--examples", 10)
    code, output = cli(*command)
    assert (code, "  mismatch: " in output) == (1, True)
    monkeypatch.setenv("FIXED", "1")
    import_again()
    code, output = cli(*command)
    assert (code, "2 workloads in full" in output) == (0, True), output


@pytest.mark.parametrize(
    ("stored", "in_force", "reason"),
    [
        ("policy.toml", "pyproject.toml", "the policy makes it advisory"),
        ("waivers", "kernelgauge-waivers", "The copy protects the caller's input"),
    ],
)
def test_a_policy_or_a_waiver_lets_its_regression_through(stored, in_force, reason):
    assert cli("compare", "base.json", "new.json")[0] == 1
    Path(stored).rename(in_force)
    code, output = cli("compare", "base.json", "new.json")
    assert (code, reason in output) == (0, True), output


def test_the_acceptance_still_covers_the_regression_between_the_run_files(in_tmp):
    assert cli("compare", *sorted((in_tmp / "history").glob("*.json")))[0] == 1
    assert cli("report", "history")[0] == 0
    assert "The copy is needed" in (in_tmp / "kernelgauge-report/report.json").read_text()
    assert len(history_frame("history")) == 42
    shutil.rmtree("history/accepted")
    assert cli("report", "history")[0] == 1


def test_a_new_run_has_the_same_costs_under_the_same_names(in_tmp):
    cli(
        "bench",
        "user_ops.py::right",
        "--device=cpu",
        "--arch=none",
        "--processes=1",
        "--out=n.json",
    )
    runs = [min((in_tmp / "history").glob("*.json")), in_tmp / "n.json"]
    old, new = (
        {
            (cost["op"], cost["workload"], cost["phase"], cost["metric"]): cost["value"]
            for cost in json.loads(run.read_text())["costs"]
            if not cost["target"]
        }
        for run in runs
    )
    assert old.items() <= new.items()


def keys(node, path=""):
    if isinstance(node, list):
        return {path}.union(*(keys(item, path) for item in node))
    if isinstance(node, dict):
        return {path}.union(*(keys(value, f"{path}.{key}") for key, value in node.items()))
    return {path}


def test_check_json_keeps_its_keys_and_verdicts(in_tmp):
    cli("check", "user_ops.py", "--device", "cpu", "--examples", 20, "--json", "new.json")
    old, new = (json.loads((in_tmp / name).read_text()) for name in ("check.json", "new.json"))
    assert keys(old) <= keys(new)
    old, new = (
        [(op["name"], op["status"], [f["kind"] for f in op["findings"]]) for op in run["ops"]]
        for run in (old, new)
    )
    assert old == new
