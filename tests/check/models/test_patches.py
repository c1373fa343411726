"""Patches that reach both models, bundles, and what `kg.assert_modules_match` refuses."""

import copy
import shlex
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from checking import cli
from locations import INPUTS
from small_models import KernelNorm, blocks, failure, fused_silu, rows, stack_of_norms, twins
from torch import nn
from torch.nn import functional

import kernelgauge as kg

pytestmark = pytest.mark.usefixtures("in_tmp")


def gate(x, offset=0.0):
    return x * x.sigmoid() + offset


class Gated(nn.Linear):
    def forward(self, x):
        return gate(super().forward(x))


def gated_twins():
    return twins(lambda: nn.Sequential(nn.Linear(8, 8), Gated(8, 8), nn.SiLU()))


@pytest.mark.parametrize("fault", ["", "backward"])
@pytest.mark.parametrize("place", ["global", "class", "torch"])
def test_the_twin_runs_without_a_patch_that_reaches_both(place, fault, monkeypatch):
    def in_gate(x):
        return fused_silu(x, fault)

    def in_forward(self, x):
        return in_gate(functional.linear(x, self.weight, self.bias))

    owner, name, patch, path = {
        "global": (sys.modules[__name__], "gate", in_gate, "1"),
        "class": (Gated, "forward", in_forward, "1"),
        "torch": (functional, "silu", lambda x, inplace: in_gate(x), "2"),
    }[place]
    monkeypatch.setattr(owner, name, patch)
    if fault:
        assert failure(*gated_twins(), rows()).startswith(f"{path}: ")
    else:
        report = kg.assert_modules_match(*gated_twins(), rows())
        assert report.judged == [path] and report.notes[0].endswith(f".{name}.")
    assert vars(owner)[name] is patch


def test_a_patch_that_the_root_applies_for_its_own_call_is_judged():
    patched, plain, ids = stack_of_norms("eps", blocks=1)
    patched[1][0] = copy.deepcopy(plain[1][0])

    def forward(ids):
        with mock.patch.object(nn.RMSNorm, "forward", lambda norm, x: KernelNorm(norm, "eps")(x)):
            return nn.Sequential.forward(patched, ids)

    patched.forward = forward
    assert "on its own, it does not launch _rms_norm" in failure(patched, plain, ids)


def test_a_kernel_that_both_launch_is_no_pass():
    patched, _, ids = stack_of_norms("eps", blocks=1)
    with pytest.raises(kg.Unsupported, match=r"^1\.0: the reference launches _rms_norm, so"):
        kg.assert_modules_match(patched, copy.deepcopy(patched), ids)


def test_a_native_operator_that_both_call_is_no_pass():
    library = torch.library.Library("patched_in_both", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x * 3, "CPU")
    patched, plain = twins(lambda: nn.Sequential(nn.Identity()))
    patched[0].forward = plain[0].forward = torch.ops.patched_in_both.double
    with (
        mock.patch.object(torch.library, "_impls", set()),  # as for a library in C++
        pytest.raises(kg.Unsupported, match=r"^0: the reference launches patched_in_both"),
    ):
        kg.assert_modules_match(patched, plain, rows())


def test_a_patched_class_with_no_source_is_no_pass():
    namespace = {"__name__": "typed_at_a_prompt", "nn": nn}
    exec("class Double(nn.Module):\n def forward(self, x): return x * 2", namespace)
    namespace["Double"].forward = lambda self, x: x * 3
    with pytest.raises(kg.Unsupported, match=r"Double\.forward was replaced for the reference too"):
        kg.assert_modules_match(*twins(lambda: nn.Sequential(namespace["Double"]())), rows())


def test_models_that_do_not_differ_pass_with_a_warning():
    with pytest.warns(UserWarning, match="no patch took effect"):
        assert kg.assert_modules_match(*gated_twins(), rows()).judged == []


def test_bad_arguments_get_clear_messages():
    patched, plain = blocks("")
    other = nn.ModuleDict({"inner": patched})
    for model, reference, x, text in [
        (other, plain, rows(), "share no submodule. The model has inner, inner.0"),
        (plain, plain, rows(), "its own reference"),
        (fused_silu, plain, rows(), "`model` must be an nn.Module, not function"),
        (nn.LazyLinear(8), plain, rows(), "weights that have no values yet"),
        (patched, plain, rows(4, 5), "the reference raised: RuntimeError"),
    ]:
        with pytest.raises(ValueError, match=text):
            kg.assert_modules_match(model, reference, x)


SCRIPT = """
import copy, sys, torch
import kernelgauge as kg

def gate(x):
    return x * x.sigmoid()

def fused(x):
    return torch.nn.functional.silu(x) * 1.01

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    def forward(self, x):
        return self.down(gate(self.up(x)))

if __name__ == "__main__":
    plain = torch.nn.Sequential(Block())
    sys.modules[__name__].gate = fused
    kg.assert_modules_match(copy.deepcopy(plain), plain, torch.randn(4, 8))
"""


def python(*args):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)


def test_a_stored_bundle_still_replays():
    """Its model has the GELU of tanh in its first block, and its twin the exact one."""
    code, output = cli("repro", INPUTS / "formats" / "module.kgb")
    assert code == 1 and "It still fails" in output, output


@pytest.mark.long
def test_a_bundle_replays_until_the_patch_is_fixed(in_tmp):
    script = in_tmp / "train.py"
    script.write_text(SCRIPT)
    message = python(script).stderr
    assert "AssertionError: 0: Block is wrong" in message
    [command] = [line for line in message.splitlines() if "kernelgauge repro" in line]
    replay = ["-m", "kernelgauge", "repro", shlex.split(command)[-1]]
    done = python(*replay)
    assert done.returncode == 1 and "down(input)" in done.stdout, done.stdout + done.stderr
    script.write_text(SCRIPT.replace(" * 1.01", ""))
    done = python(*replay)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
@pytest.mark.skipif(
    not (find_spec("liger_kernel") and find_spec("transformers")),
    reason="needs liger-kernel and transformers",
)
def test_ligers_llama_passes_and_its_planted_faults_are_named(pytestconfig):
    done = python(pytestconfig.rootpath / "benchmarks" / "llama_modules.py", "--layers=1")
    assert done.returncode == 0, done.stdout + done.stderr
