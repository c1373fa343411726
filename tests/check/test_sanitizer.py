"""`--sanitize`, with a stand-in for the program that runs the real cases and prints its reports."""

import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checking import cli, load, write_ops
from triton.compiler.compiler import CompiledKernel

from kernelgauge import bridge
from kernelgauge.check.cases.runner import CaseRunner
from kernelgauge.check.phases import sanitize
from kernelgauge.check.phases.sanitizer_log import read_log
from kernelgauge.check.settings import CheckSettings
from kernelgauge.repro.bundle import read_bundle, write_bundle
from kernelgauge.repro.script import to_script
from kernelgauge.workers import modules, targets

STRAY = """\
========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 4 bytes
=========     at void scale<float>(const T1 *, T1 *, int)+0x1a0 in /src/scale.cu:17
=========     by thread (3,0,0) in block (1,0,0)
=========     Address 0x7f0000000204 is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7f0000000000 of size 516 bytes
=========     Saved host backtrace up to driver entry point at kernel launch time
=========         Host Frame: launch in other.py:3
=========
========= ERROR SUMMARY: 1 error
"""
OTHERS = """\
========= Invalid __shared__ read of size 16 bytes
=========     at 0xda0 in /src/moe.py:175:moe_kernel
=========     by thread (96,0,0) in block (44,0,0)
=========     Address 0x404 is misaligned
=========
========= Warning: Race reported between Read access at warn+0x10 in warn.cu:1
=========
========= Error: Race reported between Write access at sum(float *)+0x70 in sum.cu:9
=========     and Read access at sum(float *)+0x90 in sum.cu:11 [128 hazards]
=========
========= Barrier error detected. Divergent thread(s) in block
=========     at wait(int)+0x40
=========     by thread (1,0,0) in block (0,0,0)
"""
IN_A_REDUCTION = """\
========= Error: Race reported between Write access at other+0x5ad20 in {0}standard.py:237
=========     and Write access at other+0x5ad20 in {0}standard.py:237 [6136 hazards]
"""
IN_A_KERNEL = """\
========= Error: Race reported between Write access at {0}+0x70 in ops.py:9
=========     and Read access at {0}+0x90 in standard.py:237 [128 hazards]
"""
STAND_IN = """\
#!{python}
import os, subprocess, sys
assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
with open("commands", "a") as file:
    print(*sys.argv[1 : sys.argv.index({python!r})], file=file)
if sys.argv[2] == "racecheck" and "RACES" in os.environ:
    sys.exit(print(os.environ["RACES"]) or int(sys.argv[4]))
if "NO_DRIVER" in os.environ:
    sys.exit(print("========= Error: Device not supported") or 255)
if sys.argv[2] == "memcheck":
    done = subprocess.run(sys.argv[sys.argv.index({python!r}) :], stdout=subprocess.PIPE)
    if b"strayed" in done.stdout:
        sys.exit(print({report!r}) or int(sys.argv[4]))
    sys.exit(done.returncode)
"""
OPS = """
def kernel(x):
    print("strayed" * ("STRAY" in os.environ), end="")
    return x + x

@kg.op(kernel=kernel, reference=lambda x: x * 2, params={"n": kg.size(1, 99)}, dtypes=["float32"])
def double(make, n):
    return {"x": make.tensor(n, grad=True)}
"""


TRITON_OPS = """
import triton
import triton.language as tl
from triton.experimental import gluon

@gluon.jit
def by_hand(x_ptr):
    pass

@triton.jit
def row_sum(x_ptr, out_ptr):
    tl.store(out_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 64))))

def kernel(x):
    out = x.new_empty(())
    row_sum[(1,)](x, out)
    return out

@kg.op(kernel=kernel, reference=lambda x: x.sum(), dtypes=["float32"])
def total(make):
    return {"x": make.tensor(64, contiguous=True)}
"""


def test_reports_become_findings_with_their_lines():
    found = read_log(STRAY * 2 + OTHERS, "memcheck").findings
    assert [(finding.kind, str(finding.source)) for finding in found] == [
        ("out_of_bounds", "/src/scale.cu:17"),
        ("misaligned", "/src/moe.py:175"),
        ("race", "sum.cu:9"),
        ("race", "None"),
    ]
    assert "1 bytes after" in found[0].message and "Host" not in found[0].message
    assert "sum.cu:11" in found[2].message


@pytest.mark.parametrize(
    ("log", "is_tritons"),
    [
        (IN_A_REDUCTION.format(""), True),
        (IN_A_REDUCTION.format("/site-packages/triton/language/"), True),
        (IN_A_REDUCTION.format("/home/me/"), False),
        (IN_A_KERNEL.format("row_sum"), True),
        (IN_A_KERNEL.format("by_hand"), False),
        ("========= Barrier error detected.\n=========     at 0x40 in ops.py:9:row_sum\n", True),
        (STRAY.replace("void scale<float>(const T1 *, T1 *, int)", "row_sum"), False),
    ],
)
def test_a_race_in_code_that_triton_generated_is_no_finding(log, is_tritons):
    reading = read_log(log, "racecheck", {"row_sum"})
    assert (reading.blames_triton, not reading.findings) == (is_tritons, is_tritons)


def test_a_gluon_kernel_is_not_taken_for_tritons(in_tmp):
    load(write_ops(in_tmp / "both.py", TRITON_OPS))
    names = bridge.triton_kernel_names(["row_sum", "by_hand"])
    assert ("row_sum" in names, "by_hand" in names) == (True, False)

    compiled = []  # as by a launcher that a session does not see
    for function in (sys.modules["both"].row_sum, sys.modules["both"].by_hand):
        kernel = CompiledKernel.__new__(CompiledKernel)
        kernel.src, kernel.name = SimpleNamespace(fn=function), f"{function.__name__}_bf16"
        kernel.module = None
        compiled.append(kernel)
    names = bridge.triton_kernel_names([])
    assert ("row_sum_bf16" in names, "by_hand_bf16" in names) == (True, False)


@pytest.fixture
def installed(in_tmp, monkeypatch):
    program = in_tmp / "bin/compute-sanitizer"
    program.parent.mkdir()
    program.write_text(STAND_IN.format(python=sys.executable, report=STRAY))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    write_ops(in_tmp / "ops.py", OPS)
    return program


def check():
    code, _ = cli("check", "ops.py", "--sanitize", "--examples=3", "--json=out.json")
    return code, json.loads(Path("out.json").read_text())["ops"][0]


@pytest.mark.long
def test_a_clean_run_says_what_ran_and_a_report_fails_the_op(installed, monkeypatch):
    code, op = check()
    assert code == 0 and any("compute-sanitizer ran 8 cases" in note for note in op["notes"])

    monkeypatch.setenv("STRAY", "1")
    code, op = check()
    [finding] = op["findings"]
    assert (code, finding["kind"], finding["source"]) == (1, "out_of_bounds", "/src/scale.cu:17")
    code, output = cli("repro", finding["bundle"])
    assert code == 3 and "--sanitize" in output

    assert read_bundle(Path(finding["bundle"])).sample.upstream
    cli("repro", finding["bundle"], "--export=script.py")
    with pytest.raises(SystemExit, match="still reports an error"):
        runpy.run_path("script.py", run_name="__main__")
    assert Path("commands").read_text().splitlines()[-1].endswith("--padding 262144")


@pytest.mark.gpu
def test_on_a_card_only_the_users_own_races_fail(installed, monkeypatch, capsys):
    [ref] = targets.discover([str(write_ops(Path("sums.py"), TRITON_OPS))])
    op, settings = modules.load(ref), CheckSettings(device="cuda")
    runner = CaseRunner(op, torch.float32, settings, lambda: None)
    monkeypatch.setenv("RACES", IN_A_REDUCTION.format("") + IN_A_KERNEL.format("row_sum"))
    [trial] = sanitize.sanitized_trials(ref, op, runner, settings)
    assert (trial.findings, trial.unchecked) == ((), None)
    memcheck, *others = Path("commands").read_text().splitlines()
    assert "--padding" in memcheck and "exclude" not in memcheck
    assert ["--kernel-name-exclude kne=row_sum" in command for command in others] == [True, True]

    monkeypatch.setattr(sanitize.sanitizer, "TOOLS", ("racecheck",))
    monkeypatch.setenv("RACES", "========= Internal Sanitizer Error: it didn't track the launch")
    [trial] = sanitize.sanitized_trials(ref, op, runner, settings)
    assert "missed a launch" in trial.unchecked

    monkeypatch.setenv("RACES", IN_A_REDUCTION.format("") + IN_A_KERNEL.format("by_hand"))
    trial = next(sanitize.sanitized_trials(ref, op, runner, settings))
    [finding] = trial.findings
    assert (finding.kind, str(finding.source)) == ("race", "ops.py:9")

    bundle = read_bundle(write_bundle(op, trial, finding, runner.platform, Path()))
    Path("script.py").write_text(to_script(op, bundle))
    with pytest.raises(SystemExit, match="still reports an error"):
        runpy.run_path("script.py", run_name="__main__")
    command = Path("commands").read_text().splitlines()[-1]
    assert ("kne=row_sum" in command, "by_hand" in command) == (True, False)
    monkeypatch.delenv("RACES")
    runpy.run_path("script.py", run_name="__main__")
    assert capsys.readouterr().out.count("It passes.") == 1
    monkeypatch.setattr("shutil.which", lambda *args, **kwargs: None)
    with pytest.raises(SystemExit, match="3"):
        runpy.run_path("script.py", run_name="__main__")


def test_a_sanitizer_that_cannot_run_leaves_the_op_unchecked(installed, monkeypatch):
    monkeypatch.setenv("NO_DRIVER", "1")
    code, op = check()
    assert code == 3 and "Device not supported" in op["unchecked"][0]

    installed.unlink()
    if sanitize.find_program() is None:
        code, op = check()
        assert code == 3 and "is not on PATH" in op["unchecked"][0]
