import dataclasses
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from checking import declare, load, search
from locations import FAULTS, INPUTS

from kernelgauge.model.errors import UsageError
from kernelgauge.repro.bundle import read_bundle, sample_for
from kernelgauge.repro.replay import rerun
from kernelgauge.trial.platform import Platform

SAMPLE = INPUTS / "formats/version-1.kgb"
CPU = torch.device("cpu")


def edited(change, version="1"):
    content = SAMPLE.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    manifest = json.loads(header["manifest"])
    change(manifest)
    header |= {"manifest": json.dumps(manifest), "version": version}
    return safetensors.torch.save(safetensors.torch.load(content), header)


def test_the_sample_of_version_1_opens_whole_and_replays():
    bundle = read_bundle(SAMPLE)
    assert (bundle.op, bundle.finding.kind) == ("broken", "mismatch")
    assert bundle.sample.case.params == {"rows": 2, "cols": 2}
    assert bundle.sample.steps[0]["x"].stride() == (1, 2)
    assert int(bundle.seen.wrong.sum()) == 2
    assert bundle.environment["device"] == "cpu"
    op = load(f"{FAULTS}/empty_like_keeps_strides.py::broken")
    with Platform(CPU).host(op):
        [comparison] = rerun(op, bundle, Platform(CPU)).outputs.mismatches.values()
    assert torch.equal(comparison.actual, bundle.seen.actual)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "not a kernelgauge bundle"),
        (lambda: b'{"ops": [], "more": true}', "not a kernelgauge bundle"),
        (lambda: safetensors.torch.save({"w": torch.ones(2)}), "not a kernelgauge bundle"),
        (lambda: SAMPLE.read_bytes()[:200], "truncated"),
        (lambda: SAMPLE.read_bytes()[:-3], "truncated"),
        (lambda: SAMPLE.read_bytes()[:-1] + b"\x55", "checksum"),
        (lambda: (1 << 40).to_bytes(8, "little") + b"{}", "too large"),
        (lambda: edited(lambda m: None, version="3"), "version 3, from a newer"),
        (lambda: edited(lambda m: m.pop("case")), "'case' is missing"),
        (lambda: edited(lambda m: m["finding"].update(sanitizer_tool="other")), "is no tool of"),
        (lambda: edited(lambda m: m["views"][0].update(offset=99)), "reaches past its memory"),
        (lambda: edited(lambda m: m["views"][0].update(dtype="load")), "not a dtype"),
        (
            lambda: edited(lambda m: m["views"][0].update(shape=[1 << 30] * 2, strides=[0, 0])),
            "too large",
        ),
    ],
)
def test_any_other_file_is_refused_with_its_cause(content, cause, tmp_path):
    (tmp_path / "b.kgb").write_bytes(content())
    with pytest.raises(UsageError, match=cause):
        read_bundle(tmp_path / "b.kgb")


@pytest.mark.parametrize(
    ("stored", "tool"),
    [
        ({}, ""),
        ({"sanitizer_tool": "synccheck", "message": "in other words"}, "synccheck"),
        ({"needs_sanitizer": True, "message": "compute-sanitizer's racecheck: ..."}, "racecheck"),
        ({"message": "compute-sanitizer's memcheck: ..."}, "memcheck"),
    ],
)
def test_the_sanitizers_tool_is_read_from_bundles_with_and_without_its_key(stored, tool, tmp_path):
    (tmp_path / "b.kgb").write_bytes(edited(lambda manifest: manifest["finding"].update(stored)))
    finding = read_bundle(tmp_path / "b.kgb").finding
    assert (finding.sanitizer_tool, finding.needs_sanitizer) == (tool, bool(tool))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "b.kgb").open("wb") as sparse:
        sparse.truncate(1 << 33)
    with pytest.raises(UsageError, match="too large"):
        read_bundle(tmp_path / "b.kgb")


def test_what_json_cannot_hold_comes_from_the_builder_but_tensors_do_not(in_tmp):
    Box = dataclasses.make_dataclass("Box", ["x", "view"])
    fills = [1.0]

    def build(make, act):
        x = torch.full((4,), fills[0])
        return {"box": Box(x, x[2:]), "act": act, "limit": float("inf")}

    def reference(box, act, limit):
        return act(box.x)

    op = declare(
        lambda box, **_: box.x.sin(), reference, build, params={"act": [torch.sin, torch.cos]}
    )
    [failure] = search(op).failures
    fills[0] = 5.0
    [inputs] = sample_for(op, read_bundle(Path(failure.bundle)), CPU).steps
    assert (inputs["act"], inputs["limit"], type(inputs["box"])) == (torch.cos, float("inf"), Box)
    assert inputs["box"].x.tolist() == [1.0] * 4
    assert inputs["box"].view.data_ptr() == inputs["box"].x[2:].data_ptr()


def test_a_failure_is_reported_even_if_its_bundle_cannot_be_written(in_tmp):
    (in_tmp / "taken").touch()
    [failure] = search(declare(lambda x: -x, lambda x: x), bundles=in_tmp / "taken").failures
    assert failure.bundle is None
    assert "no bundle was written" in failure.circumstances[-1]
