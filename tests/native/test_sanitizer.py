"""`--sanitize`, with a stand-in for the program that runs the real cases and prints its reports."""

import json
import os
import sys
from pathlib import Path

import pytest
from checking import cli, write_ops

from kernelgauge.runner.check import sanitize
from kernelgauge.runner.check.sanitizer_log import findings_in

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
STAND_IN = """\
#!{python}
import os, subprocess, sys
assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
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


def test_reports_become_findings_with_their_lines():
    found = findings_in(STRAY * 2 + OTHERS, "memcheck")
    assert [(one.kind, str(one.source)) for one in found] == [
        ("out_of_bounds", "/src/scale.cu:17"),
        ("misaligned", "/src/moe.py:175"),
        ("race", "sum.cu:9"),
        ("race", "None"),
    ]
    assert "1 bytes after" in found[0].message and "Host" not in found[0].message
    assert "sum.cu:11" in found[2].message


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


def test_a_clean_run_says_what_ran_and_a_report_fails_the_op(installed, monkeypatch):
    code, op = check()
    assert code == 0 and any("compute-sanitizer ran 8 cases" in note for note in op["notes"])

    monkeypatch.setenv("STRAY", "1")
    code, op = check()
    [finding] = op["findings"]
    assert (code, finding["kind"], finding["source"]) == (1, "out_of_bounds", "/src/scale.cu:17")
    code, output = cli("repro", finding["bundle"])
    assert code == 3 and "--sanitize" in output


def test_a_sanitizer_that_cannot_run_leaves_the_op_unchecked(installed, monkeypatch):
    monkeypatch.setenv("NO_DRIVER", "1")
    code, op = check()
    assert code == 3 and "Device not supported" in op["unchecked"][0]

    installed.unlink()
    if sanitize.find_program() is None:
        code, op = check()
        assert code == 3 and "is not on PATH" in op["unchecked"][0]
