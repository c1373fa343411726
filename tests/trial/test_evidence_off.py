"""With any one source of evidence switched off, no entry point that rests on it passes."""

import json
import subprocess
import sys

import pytest
from checking import write_ops
from projects import kernelgauge

pytestmark = pytest.mark.slow

# Each op is right. Importing the file switches off the source that the op is named after, for it.
OPS = """
import sys
import torch._dynamo  # once, and not in the worker of each op
import triton
import triton.language as tl
from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.trial import guarantees, planting, records
from kernelgauge.trial.calls import kernel_run
from kernelgauge.trial.workloads import values as workload_values
from kernelgauge.judge.logic.derivatives import Derivatives

def switch(owner, attribute, name, op_of, instead):
    real = getattr(owner, attribute)
    def switched(first, *rest, **options):
        if op_of(first).name == name and "ALL_WRONG" not in os.environ:
            return instead(real, first, *rest, **options)
        return real(first, *rest, **options)
    setattr(owner, attribute, switched)

def without_bands(real, run, op, sample, platform, key, fills=None):
    real(run, op, sample, platform, key, None if op.name == "guard_bands" else fills)

real_init = kernel_run.KernelRun.__init__
kernel_run.KernelRun.__init__ = lambda *given: without_bands(real_init, *given)
switch(planting, "_planted", "planted_errors", lambda r: r.op, lambda *_: planting.Evidence())
switch(records.CallRecord, "expected_names", "comparisons", lambda r: r.op,
       lambda real, r, side: [] if sys._getframe(2).f_code.co_name == "_paired" else real(r, side))
switch(Derivatives, "fault", "derivatives", lambda d: d._op, lambda *_: None)
switch(guarantees.deterministic, "test", "guarantee_trials", lambda p: p.op, lambda *_: None)
switch(workload_values.WorkloadValues, "trials", "workload_values", lambda w: w._op, lambda *_: [])
switch(CaseRunner, "dry_runs", "dry_runs", lambda c: c.op, lambda *_: [])
switch(CaseRunner, "trials", "search", lambda c: c.op, lambda real, c: [next(real(c))])

@triton.jit
def _double(x_ptr, out_ptr, n):
    at = tl.arange(0, 64)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) * 2, mask=at < n)

def launched(x):
    out = x.new_empty(len(x))
    _double[(1,)](x.contiguous(), out, len(x))
    return out

def is_doubled(inputs, result):
    return torch.equal(result, inputs["x"] * 2)

PLAIN = {"kernel": lambda x: x + x, "reference": lambda x: x * 2}
DECLARED = {
    "nothing": PLAIN | {"kernel": launched, "guarantees": ["deterministic"]},
    "planted_errors": PLAIN,
    "comparisons": PLAIN,
    "derivatives": PLAIN | {"reference": None, "properties": [is_doubled]},
    "guard_bands": PLAIN | {"kernel": lambda x: torch.from_numpy(x.numpy() * 2)},
    "guarantee_trials": PLAIN | {"guarantees": ["deterministic"]},
    "workload_values": PLAIN,
    "dry_runs": PLAIN | {"kernel": launched},
    "search": PLAIN,
}
for name, options in DECLARED.items():
    if "ALL_WRONG" in os.environ:
        options = options | {"kernel": lambda x: x * 5}
    kg.op(
        name=name, params={"n": kg.size(1, 9)}, dtypes=["float32"], workloads=[{"n": 64}], **options
    )(lambda make, n, name=name: {"x": make.tensor(n, grad=name == "derivatives")})
"""
ASSERTIONS = """
import torch, kernelgauge as kg
from switched_ops import DECLARED

for name, options in DECLARED.items():
    x = torch.arange(1.0, 6.0, requires_grad=name == "derivatives")
    try:
        kg.assert_matches(inputs={"x": x}, name=name, **options)
    except kg.Unsupported:
        print(name)
"""
# A guarantee's own bundle claims that guarantee, and a bundle of any other finding claims its case.
REPLAYS = """
import dataclasses, json, torch
from pathlib import Path
from kernelgauge.workers import modules, targets
from kernelgauge.repro.bundle import read_bundle, write_bundle
from kernelgauge.repro.replay import ReplayJob, replay
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import Trial

platform = Platform(torch.device("cpu"))
for found in json.loads(Path("wrong.json").read_text())["ops"]:
    [ref] = targets.discover([f"switched_ops.py::{found['name']}"])
    op, path = modules.load(ref), Path(found["findings"][0]["bundle"])
    if op.guarantees:
        bundle = read_bundle(path)
        bundle.sample.case = dataclasses.replace(bundle.sample.case, guarantee=op.guarantees[0])
        path = write_bundle(op, Trial(bundle.sample), bundle.finding, platform, Path("again"))
    status = replay(ReplayJob(path, ref, platform), 120).status
    assert status in ("passed", "unchecked"), (op, status)
    if status == "unchecked":
        print(op.name)
"""
OF_ONE_CASE = {"planted_errors", "comparisons", "derivatives", "guard_bands"}
OF_A_CHECK = OF_ONE_CASE | {"guarantee_trials", "workload_values", "dry_runs", "search"}


def printed_by(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def by_check(folder, monkeypatch):
    code, output = kernelgauge(folder, "check", "switched_ops.py", "--examples=6", "--json=o.json")
    ops = json.loads((folder / "o.json").read_text())["ops"]
    assert (code, {op["status"] for op in ops}) == (3, {"passed", "unchecked"}), output
    return {op["name"] for op in ops if op["status"] == "unchecked" and op["unchecked"]}


def by_pytest(folder, monkeypatch):
    command = [sys.executable, "-m", "pytest", "switched_ops.py", "--kg-examples=6", "-rf"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert " 1 passed" in lines[-1]
    return {line.split()[1].rstrip(":") for line in lines if line.startswith("UNCHECKED ")}


def by_bench(folder, monkeypatch):
    options = ("--arch=none", "--processes=1", "--out=run.json")
    code, output = kernelgauge(folder, "bench", "switched_ops.py", *options)
    run = json.loads((folder / "run.json").read_text())
    unchecked = {note["op"] for note in run["notes"] if note["level"] == "unchecked"}
    timed = {timing["op"] for timing in run["timings"]}
    assert (code, timed & unchecked, "nothing" in timed) == (3, set(), True), output
    return unchecked


def by_repro(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ALL_WRONG", "1")
        kernelgauge(folder, "check", "switched_ops.py", "--json=wrong.json")
    return printed_by(REPLAYS)


def by_assert_matches(folder, monkeypatch):
    return printed_by(ASSERTIONS)


@pytest.mark.parametrize(
    ("entry_point", "sources"),
    [
        (by_check, OF_A_CHECK),
        (by_pytest, OF_A_CHECK),
        (by_bench, OF_ONE_CASE | {"workload_values"}),
        (by_repro, OF_ONE_CASE | {"guarantee_trials"}),
        (by_assert_matches, OF_ONE_CASE | {"guarantee_trials"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_source_that_a_pass_rests_on_is_needed(entry_point, sources, in_tmp, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_ops(in_tmp / "switched_ops.py", OPS)
    assert entry_point(in_tmp, monkeypatch) == sources
