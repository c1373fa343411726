import json
import runpy
import shutil
import sys

import pytest
import safetensors.torch
import triton
from checking import cli, load, search, write_ops
from locations import FAULTS

from kernelgauge.repro.bundle import read_bundle
from kernelgauge.workers import modules

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.fixture
def failing(in_tmp, monkeypatch):
    """Copies a fault into the working directory, and gives its bundle."""

    def copy(name):
        monkeypatch.delitem(sys.modules, f"my_{name}", raising=False)
        file = shutil.copy(FAULTS / f"{name}.py", in_tmp / f"my_{name}.py")
        return search(load(f"{file}::broken"), examples=60).failures[0].bundle

    return copy


def mend(file):
    text = file.read_text().replace("faulty=True", "faulty=False")
    file.write_text(text.replace('("broken", True)', '("broken", False)'))
    modules._by_file.clear()
    del sys.modules[file.stem]


def test_repro_follows_todays_code(failing, in_tmp):
    bundle = failing("variance_padding")
    code, output = cli("repro", bundle, "--map", "map.png")
    assert code == 1
    assert output.index(f"Importing {in_tmp}/my_variance_padding.py") < output.index("still fails")
    assert "nearby, it passes with: cols=2; cols=4" in output
    assert "map      XXX" in output
    assert (in_tmp / "map.png").read_bytes().startswith(b"\x89PNG")
    mend(in_tmp / "my_variance_padding.py")
    assert cli("repro", bundle)[0] == 0


def test_a_bundle_can_be_studied_without_its_code(failing, in_tmp):
    bundle = failing("variance_padding")
    (in_tmp / "my_variance_padding.py").rename("moved.py")
    code, output = cli("repro", bundle, "--show")
    assert (code, "3 of 3 elements wrong" in output, "Importing" in output) == (0, True, False)
    code, output = cli("repro", bundle)
    assert (code, "--target FILE" in output) == (2, True)
    assert cli("repro", bundle, "--target", "moved.py")[0] == 1
    assert cli("repro", bundle, "--target", "moved.py::fixed")[0] == 0


def test_the_debugger_has_the_tensors(failing):
    _, output = cli("repro", failing("variance_padding"), "--pdb", stdin="inputs['x'].shape\nq\n")
    assert "torch.Size([1, 3])" in output


@pytest.mark.parametrize(
    "name",
    [
        "variance_padding",
        "store_tail_unmasked",
        "momentum_lost_after_step_one",
        "frozen_weight_drops_bias_grad",
        "upstream_grad_overwritten",
        "empty_group_unwritten",
        "cache_keyed_by_address",
        "one_config_of_twelve",
        "autotune_no_reset",
    ],
)
def test_an_exported_script_fails_until_the_kernel_is_mended(name, failing, in_tmp, monkeypatch):
    bundle = in_tmp / failing(name)
    assert cli("repro", bundle, "--export", "script.py")[0] == 1
    bundle.unlink()
    # The script reorders the configs of every autotuner of that name in its process.
    monkeypatch.setattr("gc.get_objects", lambda: tuners_of(f"my_{name}"))
    with pytest.raises((SystemExit, AssertionError)):
        runpy.run_path("script.py", run_name="__main__")
    mend(in_tmp / f"my_{name}.py")
    runpy.run_path("script.py", run_name="__main__")


def tuners_of(module):
    return [v for v in vars(sys.modules[module]).values() if type(v) is triton.runtime.Autotuner]


@pytest.mark.parametrize("faulty", ["x.mul_(w + 1e-2)", "x.mul_(w.detach())"])
def test_an_exported_script_can_update_an_input_that_requires_grad(faulty, in_tmp):
    text = """
    @kg.op(kernel=lambda x, w: {}, reference=lambda x, w: x.mul_(w), mutates=["x"], steps=2)
    def scale(make):
        return {{"x": make.tensor(5, grad=True), "w": make.tensor(5, grad=True)}}
    """
    file = write_ops(in_tmp / "in_place.py", text.format(faulty))
    assert cli("repro", search(load(file)).failures[0].bundle, "--export", "script.py")[0] == 1
    with pytest.raises(SystemExit, match="elements are wrong"):
        runpy.run_path("script.py", run_name="__main__")
    write_ops(file, text.format("x.mul_(w * 1.0 + 0.0)"))
    runpy.run_path("script.py", run_name="__main__")


def test_the_values_of_a_line_are_printed(failing, in_tmp):
    bundle = failing("zero_row_divides")
    line = read_bundle(in_tmp / bundle).finding.source.line
    code, output = cli("repro", bundle, "--print", f"my_zero_row_divides.py:{line}")
    assert (code, "nan" in output.partition("Program (")[2].lower()) == (1, True)
    assert "computes nothing" in cli("repro", bundle, "--print", "other.py:1")[1]
    assert cli("repro", bundle, "--print", "24")[0] == 2


def test_a_gpus_bundle_is_set_beside_the_emulator(failing, in_tmp):
    bundle = in_tmp / failing("variance_padding")
    content = bundle.read_bytes()
    about = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    about["manifest"] = about["manifest"].replace('"device": "cpu"', '"device": "cuda"')
    bundle.write_bytes(safetensors.torch.save(safetensors.torch.load(content), about))
    assert "gives the same wrong values as the GPU" in cli("repro", bundle, "--device=cpu")[1]
    mend(in_tmp / "my_variance_padding.py")
    assert "does not give the wrong values" in cli("repro", bundle, "--device=cpu")[1]
