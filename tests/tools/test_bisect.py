import shlex

import pytest
from projects import commit, edit, elementwise, git, kernelgauge, write

pytestmark = pytest.mark.slow

OPS = """
import kernelgauge as kg
from lib import double

@kg.op(kernel=double, reference=lambda x: 2 * x, dtypes=["float32"],
       params={"n": kg.size(1, 200)}, workloads=[{"n": 1 << 14}])
def doubled(make, n):
    return {"x": make.tensor(n)}
"""
EDITS = {
    "a comment": ("    y = ", "    # the result\n    y = "),
    "no import": ("def double", "def doubl"),
    "mended": ("def doubl", "def double"),
    "a copy": ("x.contiguous()", "x.contiguous().clone()"),
    "another comment": ("the result", "its result"),
    "a typo": ("empty_like", "empty_lik"),
    "mended again": ("empty_lik", "empty_like"),
    "the fault": ("x * 2", "x * 3"),
    "a last comment": ("its result", "one result"),
}


@pytest.fixture
def commits(tmp_path):
    write(tmp_path, {"src/lib.py": elementwise("double", "x * 2"), "ops.py": OPS})
    made = {"first": commit(tmp_path, "first")}
    for message, change in EDITS.items():
        edit(tmp_path / "src/lib.py", *change)
        made[message] = commit(tmp_path, message)
    return made


def run(folder, *arguments):
    """The library is installed from the user's tree, which must stay as it is."""
    state = [["status", "--porcelain"], ["worktree", "list"], ["for-each-ref"], ["diff"]]
    before = [git(folder, *command) for command in state]
    code, output = kernelgauge(folder, *arguments, path=folder / "src")
    assert [git(folder, *command) for command in state] == before
    return code, output


@pytest.mark.long
def test_an_op_and_its_bundle_lead_to_the_commit(tmp_path, commits):
    run(tmp_path, "check", "ops.py")
    [bundle] = (tmp_path / ".kernelgauge/bundles").iterdir()
    edit(tmp_path / "src/lib.py", "x * 3", "x * 2")  # work that is not committed
    for target in ("ops.py::doubled", bundle):
        code, output = run(tmp_path, "bisect", target, "--good", commits["first"], "--examples=4")
        assert (code, commits["the fault"] in output.splitlines()[-1]) == (0, True), output


@pytest.mark.long
def test_a_cost_leads_to_the_commit_by_the_command_in_the_report(tmp_path, commits):
    for message in ("mended", "another comment"):
        git(tmp_path, "checkout", "-q", commits[message])
        options = ["--examples=2", "--arch=none", "--processes=1"]
        code, output = run(tmp_path, "run", "ops.py", *options)
    command = next(line for line in output.splitlines() if "kernelgauge bisect" in line)
    assert command.strip() in (tmp_path / ".kernelgauge/report/index.html").read_text()
    code, output = run(tmp_path, *shlex.split(command)[1:])
    assert (code, commits["a copy"] in output.splitlines()[-1]) == (0, True), output


@pytest.mark.long
def test_commits_that_cannot_run_are_skipped_and_a_new_declaration_is_used(tmp_path):
    write(tmp_path, {"src/lib.py": elementwise("double", "x * 2")})
    good, made = commit(tmp_path, "first"), []
    for message in ("a typo", "the fault", "mended again"):
        edit(tmp_path / "src/lib.py", *EDITS[message])
        made.append(commit(tmp_path, message))
    write(tmp_path, {"ops.py": OPS})
    code, output = run(tmp_path, "bisect", "ops.py", "--good", good, "--examples=4")
    assert [line.split()[0] for line in output.splitlines()[-3:]] == made, output
    assert (code, output.count("\nskip ")) == (3, 2)


@pytest.mark.long
def test_wrong_usage(tmp_path, tmp_path_factory, commits):
    for arguments, said in (
        (["ops.py", "--good=nowhere"], "has no revision named nowhere"),
        (["ops.py", "--good=HEAD", "--bad=HEAD~2"], "must be an earlier commit"),
        (["ops.py", "--good=HEAD~1"], "it fails at --good"),
        (["other.py", "--good=HEAD~1"], "no such file"),
    ):
        code, output = run(tmp_path, "bisect", *arguments)
        assert (code, said in output) == (2, True), output
    code, output = kernelgauge(tmp_path_factory.mktemp("plain"), "bisect", "ops.py", "--good=HEAD")
    assert (code, "is not in a git repository" in output) == (2, True)
