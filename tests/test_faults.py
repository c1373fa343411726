"""Each planted fault is found, shrunk and replayed, and its corrected twin raises no alarm."""

from pathlib import Path

import pytest
import torch
from checking import load, search
from locations import FAULTS

from kernelgauge.repro.bundle import read_bundle
from kernelgauge.repro.replay import rerun
from kernelgauge.trial.platform import Platform

FILES = sorted(path.stem for path in FAULTS.glob("*.py"))
ONLY_IN_HALF = {
    "low_precision_accumulator",
    "result_left_in_float32",
    "scores_rounded_early",
    "square_overflows_half",
    "variance_clamped_by_eps",
}
KINDS = {
    "out_of_bounds": """harmless_overread intermediate_four_times_hidden last_stride_ignored
        row_gaps_ignored store_tail_unmasked upstream_grad_strides zero_stride_replaced""",
    "uninitialized": "empty_bag_divides empty_group_unwritten fewer_rows_than_sms",
    "gradient": """bias_grad_missing frozen_weight_drops_bias_grad relu_grad_at_zero
        row_grad_ignored unused_result_breaks_backward""",
    "input_modified": "input_used_as_scratch upstream_grad_overwritten",
    "overflow": "int32_offset_overflow",
    "grid_limit": "rows_on_second_grid_axis",
    "race": "load_add_store_race",
    "exception": "empty_batch_raises",
    "dtype": "result_left_in_float32",
    "fallback": "silent_fallback",
}
KIND_OF = {name: kind for kind, names in KINDS.items() for name in names.split()}


def dtype_for(name):
    return torch.float16 if name in ONLY_IN_HALF else torch.float32


@pytest.mark.parametrize("name", FILES)
def test_broken_fails_and_its_bundle_tells_broken_from_fixed(name, in_tmp):
    broken, fixed = (load(f"{FAULTS / name}.py::{op}") for op in ("broken", "fixed"))
    failure = search(broken, dtype_for(name), examples=60, workloads=False).failures[0]
    assert failure.finding.kind == KIND_OF.get(name, "mismatch")

    platform = Platform(torch.device("cpu"))
    with platform.host(broken):
        again = rerun(broken, read_bundle(Path(failure.bundle)), platform)
        mended = rerun(fixed, read_bundle(Path(failure.bundle)), platform)
    assert again.findings[0].message == failure.finding.message
    assert (mended.findings, mended.unchecked) == ((), None)


@pytest.mark.parametrize("name", FILES)
def test_fixed_passes(name, in_tmp):
    result = search(
        load(f"{FAULTS / name}.py::fixed"), dtype_for(name), examples=20, workloads=False
    )
    assert (result.status, result.cases, result.mode) == ("passed", 20, "emulated")


@pytest.mark.parametrize(
    ("name", "case", "circumstances"),
    [
        ("variance_padding", "rows=1, cols=3", []),
        ("store_tail_unmasked", "rows=1, cols=1", []),
        ("momentum_lost_after_step_one", "n=1, lr=0.01, momentum=0.9", []),
        ("inner_tail_dropped", "m=1, n=1, k=33", []),
        ("one_config_of_twelve", "n=65", ["autotune config of _add: BLOCK=64"]),
        ("frozen_weight_drops_bias_grad", "rows=1, cols=1", ["frozen: weight"]),
        ("cache_keyed_by_address", "n=1", ["a second call"]),
    ],
)
def test_only_what_matters_is_left_of_the_case(name, case, circumstances, in_tmp):
    [failure] = search(load(f"{FAULTS / name}.py::broken"), examples=60).failures
    assert failure.case == case
    assert len(failure.circumstances) == len(circumstances)
    assert all(map(str.startswith, failure.circumstances, circumstances))


@pytest.mark.parametrize(
    ("name", "step"), [("momentum_lost_after_step_one", 2), ("average_drifts_after_warm_up", 6)]
)
def test_the_first_bad_step_is_named(name, step, in_tmp):
    [failure] = search(load(f"{FAULTS / name}.py::broken")).failures
    assert failure.finding.step == step
    assert failure.finding.message.startswith(f"step {step} ")
