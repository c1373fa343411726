import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checking import cli, declare, kinds, load, search
from locations import INPUTS

import kernelgauge as kg
from kernelgauge.bridge import Fill, GuardBands
from kernelgauge.bridge.torch import guard_bands

CASES = INPUTS / "native"
SAYS = {
    "stray_write": "wrote 1 element past the end of result",
    "read_past_the_end": "reads outside input x",
    "maximum_reads_too_far": "reads outside input x",
    "write_before_the_start": "wrote 1 element before the start of result",
    "in_place_overrun": r"in_place_overrun.py:\d+: .* past the end of a tensor made by `add`",
    "gradient_overrun": "past the end of x.grad",
    "result_varies": "elements wrong",
}


@pytest.mark.parametrize("name", SAYS)
def test_broken_is_named_and_fixed_passes(name, in_tmp):
    finding = search(load(f"{CASES / name}.py::broken"), examples=60).failures[0].finding
    assert finding.kind == ("mismatch" if name == "result_varies" else "out_of_bounds")
    assert re.search(SAYS[name], finding.message), finding.message
    assert search(load(f"{CASES / name}.py::fixed"), examples=60).status == "passed"


@pytest.mark.long
def test_the_command_pytest_and_an_exported_script_agree(in_tmp):
    assert cli("check", CASES, "--examples=30", "--json=out.json")[0] == 1
    ops = json.loads(Path("out.json").read_text())["ops"]
    assert sorted(f"{op['name']} {op['status']}" for op in ops) == [
        *["broken failed"] * len(SAYS),
        *["fixed passed"] * len(SAYS),
    ]
    [bundle] = [op["findings"][0]["bundle"] for op in ops if op["label"] == "stray_write::broken"]
    assert cli("repro", bundle)[0] == 1
    assert cli("repro", bundle, "--export=script.py")[0] in (0, 1)
    script = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert SAYS["stray_write"] in script.stderr

    files = [f"{CASES / name}.py" for name in SAYS]
    command = [sys.executable, "-m", "pytest", "-rA", "--kg-examples=30", "--noconftest", *files]
    command += ["-p", "no:cacheprovider", "--import-mode=prepend"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert sorted(re.findall(r"^(PASSED|FAILED) \S*::(\w+)\[", output, re.M)) == [
        *[("FAILED", "broken")] * len(SAYS),
        *[("PASSED", "fixed")] * len(SAYS),
    ], output


def test_right_bits_that_vary_break_only_a_promise(in_tmp):
    op = load(CASES / "result_varies.py::fixed")
    assert search(op).guarantees["deterministic"] is False
    promised = declare(op.kernel, op.reference, op.builder, guarantees=["deterministic"])
    assert kinds(search(replace(promised, params=op.params))) == ["guarantee"]


def test_a_repeat_is_judged_too():
    calls = []

    def second_time_wrong(x):
        calls.append(x)
        return torch.from_numpy(x.numpy() * (2 if len(calls) < 3 else 3))

    with pytest.raises(AssertionError, match="The result varies from run to run"):
        kg.assert_matches(second_time_wrong, lambda x: x * 2, {"x": torch.ones(5)}, devices=["cpu"])


def test_tensors_keep_their_alignment_size_and_offset(in_tmp):
    seen = set()

    def kernel(x):
        out = torch.empty_like(x)
        for storage in (x.untyped_storage(), out.untyped_storage()):
            seen.add(storage.data_ptr() % 64)
        assert (out.storage_offset(), out.untyped_storage().nbytes()) == (0, out.nbytes)
        return out.copy_(x)

    assert search(declare(kernel, lambda x: x.clone())).status == "passed"
    assert seen == {0}


def frees_a_storage(x):
    x.clone().untyped_storage().resize_(0)
    return x.clone()


@pytest.mark.parametrize(
    "kernel", [lambda x: x.new_empty(1).resize_(len(x)).copy_(x), frees_a_storage]
)
def test_a_torch_kernel_may_resize_its_tensors(kernel, in_tmp):
    assert search(declare(kernel, lambda x: x.clone())).status == "passed"


def test_a_freed_tensor_gives_back_its_memory_but_not_its_finding(monkeypatch):
    monkeypatch.setattr(guard_bands, "_MOST_HELD", 0)
    bands = GuardBands(torch.device("cpu"), lambda _: Fill.NAN)
    for name in ("clean", "hit", "later", "last"):
        bands.copy(torch.ones(3), name)
        if name == "hit":
            bands._banded[-1].bands[1, 2] = 0
    assert [one.name for one in bands._banded] == ["hit", "last"]
    assert (
        str(bands.fault({})) == "the kernel wrote 1 element past the end of hit, after a gap of 2"
    )


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]
)
def test_the_fills_are_what_they_are_called(dtype):
    bands = GuardBands(torch.device("cpu"), list(Fill).__getitem__)
    for fill in Fill:
        bands.copy(torch.zeros(3, dtype=dtype), fill.name)
    nan, high, low, zero = (one.bands[0].view(dtype).double()[0] for one in bands._banded)
    large = torch.finfo(dtype).max / 2
    assert nan.isnan() and large < high < torch.inf and large < -low < torch.inf and zero == 0
