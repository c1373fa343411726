"""Faults that only a GPU would show. Each is found at its line, and its fixed twin passes."""

import re
from pathlib import Path

import pytest
import torch
from checking import load, search
from locations import INPUTS

from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.replay import rerun
from kernelgauge.trial.platform import Platform
from kernelgauge.workers import targets

pytestmark = pytest.mark.usefixtures("in_tmp")

KINDS = {
    "race": """barrier_missing_readback side_stream_no_wait read_after_write across_loop_trips
        result_not_awaited event_recorded_early input_reused_early race_in_a_late_trip""",
    "false_hint": """false_assume false_multiple_of contiguous_hint constant_mask_hint pointer_hint
        even_grid_assumed""",
    "reduce_order": "argmax_by_order",
    "misaligned": "descriptor_stride descriptor_offset",
    "compile": "shared_memory_overflow stages_overflow_a_small_card instruction_of_a_later_card",
    "device": "host_tensor_argument derived_host_tensor",
    "overflow": "loaded_slot_overflow block_offset_wraps",
    "out_of_bounds": "padding_slot block_padding_read",
}
KIND_OF = {name: kind for kind, names in KINDS.items() for name in names.split()}
TWINS = {file.stem: f"{file}::" for file in sorted(INPUTS.glob("hardware/*.py"))} | {
    ref.name.removesuffix("_broken"): f"{ref.file}::{ref.name.removesuffix('broken')}"
    for ref in targets.discover([str(INPUTS / "hardware_variants")])
    if ref.name.endswith("_broken")
}


@pytest.fixture(autouse=True)
def brief_shrinking(monkeypatch):
    monkeypatch.setattr("kernelgauge.check.failures.shrink._MOST_TRIALS", 4)


@pytest.mark.parametrize("name", TWINS)
def test_broken_fails_and_fixed_passes(name):
    broken, fixed = (load(TWINS[name] + op) for op in ("broken", "fixed"))
    options = {"examples": 24, "gpu": broken.default_gpu, "probes": False, "workloads": False}
    [failure, *_] = search(broken, broken.dtypes[0], **options).failures
    finding = failure.finding
    assert finding.kind == KIND_OF.get(name, "guarantee")
    assert finding.kind != "guarantee" or finding.subject == broken.guarantees[0]
    assert finding.source or finding.kind == "guarantee"
    if finding.kind != "guarantee" and "/more/" in TWINS[name]:
        lines = Path(finding.source.file).read_text().splitlines()
        statement = "\n".join(lines[finding.source.line - 1 : finding.source.line + 3])
        assert re.search(f"guilty: {finding.kind}", statement)
    assert search(fixed, fixed.dtypes[0], **options).status == "passed"

    if name != "graph_workspace_regrown":  # its workspace has grown by now, in this process
        platform = Platform(torch.device("cpu"), broken.default_gpu)
        with platform.host(broken):
            again = rerun(broken, read_bundle(Path(failure.bundle)), platform)
        assert again.findings[0].kind == finding.kind
