import json
import shutil

import pytest
from projects import TRITON, commit, edit, elementwise, git, kernelgauge, ops_in, write

from kernelgauge.model.op import OpRef
from kernelgauge.tools.changed.selection import select
from kernelgauge.workers.git import Repository

pytestmark = pytest.mark.slow

HELPERS = f"""{TRITON}
FACTOR = tl.constexpr(2.0)

@triton.jit
def twice(x):
    return x * FACTOR

def unused():
    return 1

def prepare():
    torch.manual_seed(0)
"""
WAYS = """
import importlib
import torch
import lib

def lazy(x):
    from .helpers import unused
    return x * unused()

def by_name(x):
    return importlib.import_module("lib.first").first(x)

@torch.library.custom_op("lib::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1

def through_torch(x):
    return torch.ops.lib.shift(x)

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return lib.third(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3
"""
OPS = """
import functools
import kernelgauge as kg
import lib
from lib import helpers, ways

helpers.prepare()
KERNELS = {name: getattr(lib, name) for name in ("first", "second", "third")}
KERNELS |= {name: getattr(ways, name) for name in ("lazy", "by_name", "through_torch")}
KERNELS["function"] = functools.lru_cache(0)(lambda x: ways.Scale.apply(x))
TOPS = {"second": 99}
for name, kernel in KERNELS.items():
    kg.op(name=name, kernel=kernel, reference=lambda x: 2 * x, dtypes=["float32"],
          params={"n": kg.size(1, TOPS.get(name, 200))}, workloads=[{"n": 4096}],
          )(lambda make, n: {"x": make.tensor(n)})
"""
NAMES = {"first", "second", "third", "lazy", "by_name", "through_torch", "function"}


@pytest.fixture
def project(tmp_path):
    shared = "from lib.helpers import twice\n"
    files = {
        "src/lib/__init__.py": "".join(
            f"from .{n} import {n}\n" for n in ("first", "second", "third")
        ),
        "src/lib/helpers.py": HELPERS,
        "src/lib/first.py": elementwise("first", "twice(x)", shared),
        "src/lib/second.py": elementwise("second", "twice(x)", shared),
        "src/lib/third.py": elementwise("third", "x + x"),
        "src/lib/ways.py": WAYS,
        "suites/ops.py": OPS,
        "README.md": "words",
        "requirements.txt": "triton",
    }
    write(root := tmp_path / "a project", files)
    commit(root, "first")
    return root


def reached(project, monkeypatch, installed=None):
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(installed or project / "src")
    refs = [OpRef(name, str(project / "suites/ops.py")) for name in NAMES]
    selection = select(refs, Repository(project), git(project, "rev-parse", "HEAD"))
    assert len(git(project, "worktree", "list").splitlines()) == 1
    return NAMES - selection.unreached


@pytest.mark.parametrize(
    ("file", "old", "new", "ops"),
    [
        ("README.md", "words", "others", []),
        ("src/lib/helpers.py", "FACTOR =", "# a comment\n\nFACTOR =", []),
        ("src/lib/first.py", "at < n)\n", "at <= n)\n", ["first"]),
        ("src/lib/first.py", "y_ptr, n,", "y_ptr, n: tl.constexpr,", ["first"]),
        ("src/lib/helpers.py", "x * FACTOR", "FACTOR * x", ["first", "second"]),
        ("src/lib/helpers.py", "2.0", "2.5", ["first", "second"]),
        ("src/lib/helpers.py", "return 1", "return 2", ["lazy"]),
        ("src/lib/third.py", "x + x", "x - x", ["third", "function"]),
        ("src/lib/ways.py", "grad * 3", "grad * 2", ["function"]),
        ("src/lib/ways.py", "x + 1", "x + 2", ["through_torch"]),
        ("suites/ops.py", '"second": 99', '"second": 98', ["second"]),
        ("suites/ops.py", "2 * x", "3 * x", NAMES),
        ("src/lib/helpers.py", "manual_seed(0)", "manual_seed(1)", NAMES),
        ("src/lib/third.py", "@triton", "torch.backends.cudnn.enabled = False\n@triton", NAMES),
        ("requirements.txt", "triton", "triton==3.6", NAMES),
    ],
)
def test_an_edit_reaches_the_ops_that_run_it(project, monkeypatch, file, old, new, ops):
    edit(project / file, old, new)
    assert reached(project, monkeypatch) == {*ops, "by_name"}  # that one is always in doubt


def test_an_installed_copy_counts_as_the_project(project, monkeypatch, tmp_path):
    edit(project / "src/lib/helpers.py", "2.0", "2.5")
    shutil.copytree(project / "src", tmp_path / "site-packages")
    found = reached(project, monkeypatch, tmp_path / "site-packages")
    assert found == {"first", "second", "by_name"}


def test_a_new_file_counts_if_the_code_may_read_it(project, monkeypatch):
    write(project, {"run.json": "{}"})
    assert reached(project, monkeypatch) == {"by_name"}
    write(project, {"src/lib/configs/h100.json": "{}"})
    assert reached(project, monkeypatch) == NAMES


@pytest.mark.long
def test_a_skipped_op_is_not_missing_and_its_finding_stands(project, tmp_path):
    def run(*arguments):
        return kernelgauge(project, *arguments, path=project / "src")

    edit(project / "src/lib/second.py", "twice(x)", "x")
    commit(project, "second")
    options = ["suites/ops.py::first", "suites/ops.py::second", "suites/ops.py::third"]
    options += ["--examples=3", "--arch=none", "--processes=1", f"--history={tmp_path}/history"]
    assert run("run", *options)[0] == 1
    edit(project / "src/lib/third.py", "x + x", "x * 2")
    code, output = run("run", *options, "--changed=HEAD", f"--json={tmp_path}/check.json")
    statuses = {name: op["status"] for name, op in ops_in(tmp_path / "check.json").items()}
    assert statuses == {"first": "skipped", "second": "skipped", "third": "passed"}
    report = json.loads((project / ".kernelgauge/report/report.json").read_text())
    assert (code, report["counts"]["missing"]) == (1, 0), output
    assert [finding["op"] for finding in report["findings"]] == ["second"]
    code, output = run("compare", *sorted((tmp_path / "history").glob("*.json")))
    assert (code, "missing" in output, "2 ops skipped" in output) == (0, False, True), output


@pytest.mark.parametrize("command", ["check", "bench", "run"])
@pytest.mark.long
def test_a_bad_revision_and_a_folder_with_no_git(project, tmp_path, command):
    code, output = kernelgauge(project, command, "suites", "--changed=--nowhere")
    assert (code, "has no revision named --nowhere" in output) == (2, True)
    code, output = kernelgauge(tmp_path, command, "--changed=HEAD")
    assert (code, "is not in a git repository" in output) == (2, True)
