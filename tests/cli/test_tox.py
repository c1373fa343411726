"""The tox.ini that docs/ci.md gives, run by tox in a user's repository."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from locations import EXAMPLES
from projects import commit, edit, git, write

PROJECT = {
    "pyproject.toml": "[tool.kernelgauge]\nexamples = 2\njobs = 1\n",
    "src/mylib.py": """
        import torch
        import triton
        import triton.language as tl

        @triton.jit
        def _double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
            index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out_ptr + index, 2 * tl.load(x_ptr + index, index < n), index < n)

        def double(x):
            x = x.contiguous()
            out = torch.empty_like(x)
            _double[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 64)
            return out
        """,
    "suites/ops.py": """
        import torch
        import kernelgauge as kg
        import mylib

        @kg.op(
            kernel=mylib.double,
            reference=lambda x: 2 * x,
            params={"n": kg.size(1, 100)},
            dtypes=[torch.float32],
            workloads=[{"n": 100}],
            headroom=1,
        )
        def double(make, n):
            return {"x": make.tensor(n, grad=False)}
        """,
}


@pytest.fixture
def project(tmp_path):
    [ini] = re.findall(r"```ini\n(.*?)```", (EXAMPLES.parent / "docs/ci.md").read_text(), re.DOTALL)
    folder = tmp_path / "my project"
    write(folder, {**PROJECT, "tox.ini": ini})
    commit(folder, "Add a kernel")
    (folder / ".git/info").mkdir(exist_ok=True)
    (folder / ".git/info/exclude").write_text(".tox\n")
    git(folder, "update-ref", "refs/remotes/origin/main", "HEAD")
    return folder


def tox(project, environment):
    """Nothing is installed: `kernelgauge` is a script that runs the one under test."""
    script = project.parent / "bin/kernelgauge"
    path = shlex.quote(os.environ.get("PYTHONPATH", os.devnull))
    python = shlex.quote(sys.executable)
    command = f'PYTHONPATH="$PYTHONPATH":{path} exec {python} -P -m kernelgauge "$@"'
    write(script.parent, {script.name: f"#!/bin/sh\n{command}\n"})
    script.chmod(0o755)
    section = "testenv:gate" if environment == "gate" else "testenv"
    overrides = ["-x", "testenv.deps=", "-x", f"{section}.allowlist_externals+=kernelgauge"]
    # Where CI is set, tox lists the installed packages with pip, which this environment lacks.
    overrides.append("--no-list-dependencies")
    quick = ["--arch", "none", "--processes", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "tox", "run", "-e", environment, *overrides, "--", *quick],
        cwd=project,
        env=os.environ
        | {
            "CI": "true",
            "PATH": f"{script.parent}{os.pathsep}{os.environ['PATH']}",
            "VIRTUALENV_NO_SEED": "1",
        },
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        ("x if x.is_contiguous() else x.contiguous()", 0, "No regression found"),
        ("x.contiguous().clone()", 1, "an extra copy"),
    ],
)
@pytest.mark.long
def test_the_gate(project, new, code, words):
    edit(project / "src/mylib.py", "x.contiguous()", new)
    commit(project, "Change the wrapper")
    exit_code, output = tox(project, "gate")
    assert (exit_code, "may reach 1 of 1 ops" in output) == (code, True), output
    assert words in (project / ".kernelgauge/gate/report.md").read_text()
    assert len(git(project, "worktree", "list").splitlines()) == 1


def test_the_nightly(project):
    exit_code, output = tox(project, "nightly")
    assert exit_code == 0, output
    [run] = [json.loads(file.read_text()) for file in project.glob(".kernelgauge/history/*.json")]
    assert [check["status"] for check in run["checks"]] == ["passed"]
    assert run["costs"] and run["commit"] == git(project, "rev-parse", "HEAD")
    assert "First run" in (project / ".kernelgauge/report/index.html").read_text()
