"""The planted changes of benchmarks/bench_regressions.py, in one process and for one target."""

import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelgauge.bench import costs
from kernelgauge.bench.plan import BenchSettings, cells_of
from kernelgauge.cli import app
from kernelgauge.reports.store.runfile import write_run
from kernelgauge.reports.store.schema import Cost, Run
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "bench_regressions.py"))
# Timing single lines takes seconds, and test_host.py covers it.
CHANGES = [change for change in SCRIPT["CHANGES"] if "builtin" not in change.name]


def costs_file(source, name, folder):
    (folder / "ops.py").write_text(source)
    (ref,) = discover([f"{folder / 'ops.py'}::{name}"])
    op, records = load(ref), []
    (cell,) = cells_of(ref, op, BenchSettings())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kernelgauge.measure.costs.host._TIMED_SIZES", ())
        costs.count_costs(op, cell, records.append)
    costs.compile_for(op, cell, "sm_90", records.append)
    found = tuple(record for record in records if isinstance(record, Cost))
    write_run(Run(costs=found), folder / "run.json")
    return str(folder / "run.json")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    source = SCRIPT["HEALTHY"].read_text()
    names = {change.op for change in CHANGES}
    return {name: costs_file(source, name, tmp_path_factory.mktemp(name)) for name in names}


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.name)
@pytest.mark.long
def test_compare_fails_and_names_the_cause(change, bases, tmp_path):
    new = costs_file(change.applied(), change.op, tmp_path)
    result = CliRunner().invoke(app, ["compare", bases[change.op], new])
    assert result.exit_code == 1
    for word in change.words:
        assert word in " ".join(result.output.split())


@pytest.mark.long
def test_a_harmless_edit_changes_no_verdict(bases, tmp_path):
    source = SCRIPT["HEALTHY"].read_text().replace("_gated_norm", "_renamed")
    source = source.replace(
        "    rows, cols = x.shape\n", "    assert x.ndim == 2\n    rows, cols = x.shape\n"
    )
    for name, base in bases.items():
        (tmp_path / name).mkdir()
        new = costs_file(f"\n\n{source}", name, tmp_path / name)
        assert CliRunner().invoke(app, ["compare", base, new]).exit_code == 0
