"""An exported script replays on the engine that can show its finding, or says that it cannot."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checking import load, search, write_ops

from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.script import to_script

pytestmark = pytest.mark.usefixtures("in_tmp")

OPS = """
import triton
import triton.language as tl

@triton.jit
def _double(x_ptr, out_ptr, n):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at, {load})
    tl.store(out_ptr + at, x * {factor}, at < n)

def kernel(x):
    out = torch.empty_like(x)
    {launch}
    return out

@kg.op(kernel=kernel, reference=lambda x: x * 2, params={{"n": (40,)}}, known=[{known}])
def double(make, n):
    return {{"x": make.tensor(n, contiguous=True)}}
"""
LAUNCH = "_double[(1,)](x, out, len(x))"


def write(load="at < n", factor="2", launch=LAUNCH, known=""):
    text = OPS.format(load=load, factor=factor, launch=launch, known=known)
    return write_ops(Path("doubling.py").absolute(), text)


def export(file, device, **changes):
    op = load(file)
    [failure] = search(op, examples=2, probes=False, device=device).failures
    bundle = replace(read_bundle(Path(failure.bundle)), **changes)
    Path("script.py").write_text(to_script(op, bundle))
    return bundle


def run_script():
    sys.path_importer_cache.pop(".", None)  # it would still mean an earlier test's folder
    runpy.run_path("script.py", run_name="__main__")


def test_a_fault_that_the_wrapper_swallows_still_fails():
    swallowing = f"try: {LAUNCH}\n    except Exception: out = x * 2"
    export(write(load="at <= n", launch=swallowing), "cpu")
    with pytest.raises(UserWarning, match="caught this fault"):
        run_script()


@pytest.mark.filterwarnings("ignore:kernelgauge. Waived")
@pytest.mark.parametrize("needs_judge", [False, True])
def test_a_known_fault_of_another_kind_is_passed_over(needs_judge):
    known = 'kg.known("the allocator pads", kind="out_of_bounds")'
    export(write(load="at <= n", factor="3.0", known=known), "cpu", needs_bands=needs_judge)
    with pytest.raises((SystemExit, AssertionError), match="wrong"):
        run_script()
    for load_mask in ("at <= n", "at < n"):
        write(load=load_mask, known=known)
        run_script()


@pytest.mark.gpu
def test_the_emulators_finding_replays_in_the_emulator_beside_a_card():
    """No GPU shows a read of one element too many, whose value is dropped."""
    file = write(load="at <= n")
    export(file, "cpu")
    with file.open("a") as text:
        text.write("print(repr(os.getenv('CUDA_VISIBLE_DEVICES')))")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.returncode, "past its end" in done.stderr) == (1, True)
    assert done.stdout == "''\n"
    write()
    run_script()


@pytest.mark.gpu
def test_a_finding_of_both_engines_replays_on_either(monkeypatch, capsys):
    assert not export(write(factor="3.0"), "cuda").needs_card
    for has_card in (True, False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda has_card=has_card: has_card)
        write(factor="3.0")
        with pytest.raises(SystemExit, match="elements are wrong"):
            run_script()
        write()
        run_script()
        assert ("run it there too" in capsys.readouterr().out) == (not has_card)


@pytest.mark.gpu
def test_a_finding_that_needs_the_card_does_not_pass_without_one(monkeypatch, capsys):
    """Fresh memory may hold the right values by luck, so only marked memory shows this one."""
    bundle = export(write(launch="_double[(1,)](x, out, len(x) - 1)"), "cuda")
    assert (bundle.finding.kind, bundle.needs_card) == ("uninitialized", True)
    with pytest.raises((SystemExit, AssertionError), match=r"never written|nobody wrote"):
        run_script()
    write()
    run_script()
    assert capsys.readouterr().out == "It passes.\n"

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="3"):
        run_script()
    assert "it takes a GPU to show this failure" in capsys.readouterr().out
