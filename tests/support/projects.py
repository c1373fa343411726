"""Small kernel libraries in folders of their own, and the command run on them as a user would."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

TRITON = "import torch\nimport triton\nimport triton.language as tl\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    # Python's cached bytecode misses an edit of the same size within the same second.
    for cached in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
        cached.unlink()


def git(folder, *arguments):
    who = ["-c", "user.name=kernelgauge", "-c", "user.email=kernelgauge@example.com"]
    done = subprocess.run(["git", *who, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit(folder, message):
    if not (folder / ".git").exists():
        git(folder, "init", "-q")
        (folder / ".gitignore").write_text("__pycache__\n.kernelgauge\n")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


def kernelgauge(folder, *arguments, path=None):
    """The exit code and the output. `path` stands for where the project is installed."""
    places = filter(None, [path and str(path), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [sys.executable, "-P", "-m", "kernelgauge", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(places)},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stderr + done.stdout


def captured_declaration(folder, module, name, reference, verdict):
    """Run `module` as a script under `capture`, and return the declaration of its `name`."""
    options = ["--kernel", f"{module}:{name}", "--reference", f"{module}:{reference}"]
    command = [sys.executable, f"{module}.py"]
    code, output = kernelgauge(folder, "capture", *options, "--out", "ops.py", "--", *command)
    assert (code, f"{verdict} {name}" in output) == (0, True), output
    return (folder / "ops.py").read_text()


def ops_in(file):
    return {op["name"]: op for op in json.loads(Path(file).read_text())["ops"]}


def elementwise(name, formula, imports=""):
    """A module with one kernel, and a function that launches it."""
    return f"""{TRITON}{imports}

@triton.jit
def _{name}(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    tl.store(y_ptr + at, {formula}, mask=at < n)


def {name}(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    _{name}[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), 64)
    return y
"""
