"""CUDA ops at their workloads, through the commands. The first test builds their extension."""

import json
import shutil
from pathlib import Path

import pytest
from projects import commit, edit, elementwise, git, kernelgauge, ops_in, write

from kernelgauge.model.op import OpRef
from kernelgauge.tools.changed.selection import select
from kernelgauge.workers.git import Repository

pytestmark = [pytest.mark.slow, pytest.mark.long]

SOURCES = Path(__file__).parents[2] / "inputs" / "cuda_workloads"
QUICKLY = ["--examples=4", "--memory-cap=0.0625", "-j1"]
ROWS, COLS = 8192, 4096  # of the norm's workload


@pytest.fixture
def project(tmp_path, nvcc):
    """The host code is built once for all copies."""
    ignored = shutil.ignore_patterns("__pycache__", ".kernelgauge")
    return shutil.copytree(SOURCES, tmp_path / "project", ignore=ignored)


def check(project, *names):
    targets = [f"workload_ops.py::{name}" for name in names]
    code, output = kernelgauge(project, "check", *targets, *QUICKLY, "--json=check.json")
    return code, output, ops_in(project / "check.json")


def test_right_ops_pass_at_large_workloads_and_state_their_limits(project):
    code, output, ops = check(project, "add_fixed", "rows_fixed", "negate_fixed", "norm")
    assert code == 0, output
    for op in ops.values():
        assert (op["status"], op["mode"]) == ("passed", "emulated")
        assert [limit["kind"] for limit in op["limits"]] == ["memory", "memory"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("add_broken", ["overflow: ", "kernels.cu:14", "add_kernel<int>", "rows=131,073"]),
        ("rows_broken", ["grid_limit: ", "65,536 blocks along y", "rows=65,536"]),
        ("negate_broken", ["mismatch: "]),  # Only a slice of its own launches the wrong instance.
    ],
)
def test_a_fault_that_needs_a_large_size_is_found(project, name, words):
    code, output, _ = check(project, name)
    assert code == 1, output
    assert all(word in " ".join(output.split()) for word in words), output


def bench(project, out, *names):
    targets = [f"workload_ops.py::{name}" for name in names]
    options = ["--processes=1", "--arch=sm_90", "--arch=gfx942", *QUICKLY[1:]]
    code, output = kernelgauge(project, "bench", *targets, *options, f"--out={out}")
    assert code == 0, output
    assert "not compiled for gfx942, as it launches CUDA C++" in " ".join(output.split())
    costs = json.loads((project / out).read_text())["costs"]
    return {(cost["op"].rpartition(":")[2], cost["metric"]): cost["value"] for cost in costs}


def test_bench_counts_the_bytes_and_compare_gates_a_spill_a_pass_and_a_launch(project):
    costs, count = bench(project, "base.json", "add_fixed", "norm"), 1 << 29
    assert (costs["add_fixed", "bytes_read"], costs["add_fixed", "flops"]) == (8 * count, count)
    assert (costs["add_fixed", "bytes_written"], costs["add_fixed", "launches"]) == (4 * count, 1)
    assert costs["norm", "bytes_read"] == 4 * (2 * ROWS * COLS + COLS)
    assert (costs["norm", "bytes_written"], costs["norm", "spills"]) == (4 * ROWS * COLS, 0)
    assert kernelgauge(project, "compare", "base.json", "base.json")[0] == 0

    launch = "  kernel<<<blocks_for(count), kThreads>>>(x, y, out, count);\n"
    edit(project / "kernels.cu", launch, 2 * launch)
    edit(project / "kernels.cu", "void norm_kernel", "void __maxnreg__(24) norm_kernel")
    unrolled = """float squares = 0, held[32];
  for (int at = 0; at < 32; ++at) held[at] = __ldcv(weight + (at < cols ? at : 0));"""
    edit(project / "kernels.cu", "float squares = 0;", unrolled)
    kept = """for (int at = 0; at < 32; ++at) squares += held[at] == cols + 1e30f + squares;
  const float scale"""
    edit(project / "kernels.cu", "const float scale", kept)
    bench(project, "new.json", "add_fixed", "norm")
    code, output = kernelgauge(project, "compare", "base.json", "new.json", "--out=gate")
    assert code == 1, output
    rows = json.loads((project / "gate/report.json").read_text())["series"]
    regressed = {row["metric"]: row for row in rows if row["verdict"] == "regressed"}
    assert {"spills", "launches", "bytes_read"} <= regressed.keys(), output
    assert regressed["spills"]["kernel"] == "norm_kernel"
    assert "add_kernel<long>" in output


TRITON_OPS = """
import kernelgauge as kg
from lib import double

@kg.op(kernel=double, reference=lambda x: 2 * x, dtypes=["float32"], params={"n": kg.size(1, 9)})
def doubled(make, n):
    return {"x": make.tensor(n)}
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "reached"),
    [
        ("settings.cuh", "1e-6f", "1.0001e-6f", {"norm"}),
        ("workload_ops.py", '.cu")]', '.cu")], extra_cuda_cflags=["-DFAST"]', {"norm"}),
        ("lib.py", "x * 2", "2 * x", {"doubled"}),
        ("unused.cu", "old", "new", {"norm", "doubled"}),
    ],
)
def test_changed_follows_the_files_of_an_extension(project, monkeypatch, file, old, new, reached):
    files = {"lib.py": elementwise("double", "x * 2"), "triton_ops.py": TRITON_OPS}
    write(project, files | {"unused.cu": "// old"})
    base = commit(project, "first")
    edit(project / file, old, new)
    monkeypatch.chdir(project)
    homes = {"norm": "workload_ops.py", "doubled": "triton_ops.py"}
    refs = [OpRef(name, str(project / home)) for name, home in homes.items()]
    selection = select(refs, Repository(project), base)
    assert homes.keys() - selection.unreached == reached, selection.remarks


def test_bisect_builds_each_commit_though_the_declaration_names_todays_files(project):
    ops = project / "workload_ops.py"
    declarations = ops.read_text()
    ops.unlink()
    good = commit(project, "first")
    edit(project / "kernels.cu", "x[at] + y[at]", "x[at] - y[at]")
    fault = commit(project, "the fault")
    edit(project / "kernels.cu", "  // FAULT overflow", "")
    commit(project, "a comment")
    ops.write_text(declarations)
    target = "workload_ops.py::add_fixed"
    code, output = kernelgauge(project, "bisect", target, "--good", good, "--examples=4")
    assert (code, fault in output.splitlines()[-1]) == (0, True), output
    assert git(project, "status", "--porcelain") == "?? workload_ops.py"
