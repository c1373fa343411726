"""The same declarations get the same verdict from every entry point."""

import json
import subprocess
import sys

import pytest
from checking import cli, write_ops

# With ALL_WRONG set every op simply fails, which gives each a bundle to replay.
OPS = """
import ctypes, signal
import triton
import triton.language as tl

@triton.jit
def _unmodelled(x_ptr):
    x = tl.load(x_ptr).to(tl.int32)
    tl.store(x_ptr, tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1))

def crash(x):
    os.kill(os.getpid(), signal.SIGSEGV)

def unmodelled(x):
    _unmodelled[(1,)](x.clone())
    return x * 2

DECLARED = {
    "passing": (lambda x: x + x, []),
    "failing": (lambda x: x * 3, []),
    "known": (lambda x: x * 3, [kg.known("a reason", kind="mismatch")]),
    "behind_known": (lambda x: (x * 3).double(), [kg.known("a reason", kind="dtype")]),
    "crashing": (crash, []),
    "known_crash": (crash, [kg.known("a reason", kind="crash")]),
    "unchecked": (unmodelled, []),
}
for name, (kernel, known) in DECLARED.items():
    if "ALL_WRONG" in os.environ:
        kernel, known = (lambda x: x * 5), []
    kg.op(
        name=name,
        kernel=kernel,
        reference=lambda x: x * 2,
        params={"n": kg.size(1, 9)},
        dtypes=["float32"],
        workloads=[{"n": 64}],
        known=known,
    )(lambda make, n: {"x": make.tensor(n)})
"""
ASSERTIONS = """
import multiprocessing, torch, kernelgauge as kg
from verdict_ops import DECLARED

def exit_code(kernel, known):
    try:
        kg.assert_matches(kernel, lambda x: x * 2, {"x": torch.arange(5.0)}, known=known)
    except kg.Unsupported:
        raise SystemExit(3)
    except AssertionError:
        raise SystemExit(1)

for name, declared in DECLARED.items():
    process = multiprocessing.get_context("fork").Process(target=exit_code, args=declared)
    process.start()
    process.join()
    print(name, 1 if process.exitcode < 0 else process.exitcode)
"""
STATUSES = {
    "passing": "passed",
    "failing": "failed",
    "known": "known",
    "behind_known": "failed",
    "crashing": "failed",
    "known_crash": "known",
    "unchecked": "unchecked",
}
CODES = {"passed": 0, "known": 0, "failed": 1, "unchecked": 3}
CPU = ("--device", "cpu")
QUICK_BENCH = (*CPU, "--arch", "none", "--processes", 1)


def by_check(folder, monkeypatch):
    assert cli("check", "verdict_ops.py", *CPU, "--examples", 8, "--json", "out.json")[0] == 1
    ops = json.loads((folder / "out.json").read_text())["ops"]
    assert {op["name"]: op["status"] for op in ops} == STATUSES
    return {op["name"]: CODES[op["status"]] for op in ops}


def by_bench(folder, monkeypatch):
    return {name: cli("bench", f"verdict_ops.py::{name}", *QUICK_BENCH)[0] for name in STATUSES}


def by_run(folder, monkeypatch):
    options = (*QUICK_BENCH, "--examples", 8)
    return {
        name: cli("run", f"verdict_ops.py::{name}", *options, "--history", name)[0]
        for name in STATUSES
    }


def by_repro(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ALL_WRONG", "1")
        cli("check", "verdict_ops.py", *CPU, "--json", "wrong.json")
    ops = json.loads((folder / "wrong.json").read_text())["ops"]
    return {op["name"]: cli("repro", op["findings"][0]["bundle"], *CPU)[0] for op in ops}


def by_pytest(folder, monkeypatch):
    command = [sys.executable, "-m", "pytest", "verdict_ops.py", "-v", "--kg-device=cpu"]
    options = ["--kg-examples=8", "--kg-allow-unchecked"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stdout + done.stderr) == (1, False)
    codes = {"PASSED": 0, "XFAIL": 0, "FAILED": 1, "SKIPPED": 3}
    lines = [
        line.split() for line in done.stdout.splitlines() if line.startswith("verdict_ops.py::")
    ]
    return {test.split("::")[1].split("[")[0]: codes[outcome] for test, outcome, *_ in lines}


def by_assert_matches(folder, monkeypatch):
    done = subprocess.run([sys.executable, "-c", ASSERTIONS], capture_output=True, text=True)
    return {name: int(code) for name, code in map(str.split, done.stdout.splitlines())}


@pytest.mark.parametrize(
    "entry_point", [by_check, by_bench, by_run, by_repro, by_pytest, by_assert_matches]
)
def test_every_entry_point_gives_the_same_verdict(entry_point, in_tmp, monkeypatch):
    write_ops(in_tmp / "verdict_ops.py", OPS)
    expected = {name: CODES[status] for name, status in STATUSES.items()}
    assert entry_point(in_tmp, monkeypatch) == expected
