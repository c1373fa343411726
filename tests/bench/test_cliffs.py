"""Real kernels through the dry run, the compiler and `compare`, in both directions."""

import pytest
from locations import INPUTS
from run_files import cli

from kernelgauge.bench import costs
from kernelgauge.bench.plan import BenchSettings, cells_of
from kernelgauge.measure.costs import profiled
from kernelgauge.reports.store.runfile import write_run
from kernelgauge.reports.store.schema import Cost, Note, Run
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover


def records_of(name, settings, arch="sm_90"):
    (ref,) = discover([f"{INPUTS / 'tuned_ops.py'}::{name}"])
    op, records = load(ref), []
    (cell,) = cells_of(ref, op, BenchSettings(sweeps="by_4" in settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(op.kernel.__globals__, "SETTINGS", settings)
        patch.setattr(costs, "measure_host", lambda *_: [])
        patch.setattr(costs, "_publish_limits", lambda *_: None)
        costs.count_costs(op, cell, records.append)
        costs.compile_for(op, cell, arch, records.append)
    return records


def measure(*arguments):
    return tuple(record for record in records_of(*arguments) if isinstance(record, Cost))


def value(figures, metric, target="sm_90"):
    (found,) = [cost.value for cost in figures if (cost.metric, cost.target) == (metric, target)]
    return found


@pytest.mark.parametrize(
    ("name", "fast", "slow", "cause"),
    [
        ("exp", {}, {"programs": 12}, "_exp has a grid of 12 for 132 SMs"),
        ("exp", {"by_4": True}, {"by_4": False}, "less vectorised"),
        ("exp", {"times": 16, "base_2": True}, {"times": 16}, "more machine instructions"),
        ("matmul", {}, {"tiles": [(64, 64, 1)]}, "the main loop has lost its pipeline"),
        ("matmul", {}, {"tiles": [(64, 16)]}, "as with smaller tiles"),
        # These are ordinary tuning.
        ("exp", {}, {"programs": 528}, None),
        ("matmul", {}, {"tiles": [(128, 64, 2)]}, None),
        ("matmul", {}, {"tiles": [(64, 16), (64, 64, 1), ()]}, None),
    ],
)
def test_a_slowdown_gates_with_its_cause_and_its_reverse_passes(in_tmp, name, fast, slow, cause):
    write_run(Run(costs=measure(name, fast)), "fast.json")
    write_run(Run(costs=measure(name, slow)), "slow.json")
    result = cli("compare", "fast.json", "slow.json")
    assert result.exit_code == (1 if cause else 0), result.output
    assert (cause or "No regression") in " ".join(result.output.split())
    result = cli("compare", "slow.json", "fast.json")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942"])
def test_the_depth_of_a_pipeline_is_its_number_of_stages(arch):
    for stages in (1, 3):
        assert (
            value(measure("matmul", {"tiles": [(64, 64, stages)]}, arch), "pipeline", arch)
            == stages
        )


def test_instructions_follow_the_work_whether_programs_or_trips_do_it():
    spread, looped = (measure("exp", {"times": 16, "programs": count}) for count in (32768, 528))
    assert value(looped, "instructions") == pytest.approx(value(spread, "instructions"), rel=0.1)
    assert value(looped, "instructions") > 16 * 32768 * 1000


def test_the_floor_is_that_of_the_bytes_or_of_the_products():
    moved, multiplied = 2 * 32768 * 1000 * 4, 2 * 4096**3
    assert value(measure("exp", {}), "floor_time", "a100") == pytest.approx(moved / 2039e9, 1e-3)
    assert value(measure("matmul", {}), "floor_time", "a100") == pytest.approx(
        multiplied / 312e12, 1e-3
    )


def unchecked(settings):
    notes = [record for record in records_of("matmul", settings) if isinstance(record, Note)]
    return " ".join(note.message for note in notes if note.level == "unchecked")


def test_a_kernel_whose_profiled_configs_do_not_fit_is_unchecked(monkeypatch):
    settings = {"tiles": [(64, 64, 32), ()]}
    assert unchecked(settings) == ""
    monkeypatch.setattr(profiled, "MOST_CONFIGS", 1)
    assert "none of the first 1 configs of _matmul fits" in unchecked(settings)


def test_a_loop_with_no_source_lines_is_unchecked(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    assert "TRITON_DISABLE_LINE_INFO" in unchecked({})
