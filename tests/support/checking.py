"""Declares and checks small ops inside the test's own process."""

import sys
import textwrap

import torch
from typer.testing import CliRunner

import kernelgauge as kg
from kernelgauge.check.search import Search
from kernelgauge.check.settings import CheckSettings
from kernelgauge.cli import app
from kernelgauge.model.errors import UsageError
from kernelgauge.workers import modules, targets

HEADER = "import os, time\nimport torch\nimport kernelgauge as kg\n"


def vector(make, n):
    return {"x": make.tensor(n)}


def double(x):
    return x * 2


def declare(kernel, reference=None, builder=vector, **options):
    options.setdefault("params", {"n": kg.size(0, 40)})
    return kg.op(kernel=kernel, reference=reference, **options)(builder)


def search(op, dtype=torch.float32, **settings):
    settings = {"examples": 30, "goes_on": False, **settings}
    return Search(op, dtype, CheckSettings(**settings)).run()


def kinds(result):
    return [str(failure.finding.kind) for failure in result.failures]


def load(target):
    [ref] = targets.discover([str(target)])
    return modules.load(ref)


def write_ops(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADER + textwrap.dedent(text))
    forget(path)
    return path


def forget(path):
    """So that the file is imported anew."""
    modules._by_file.pop(path.resolve(), None)
    sys.modules.pop(path.stem, None)


def cli(*arguments, stdin=None):
    """The exit code and the output of a command."""
    result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin)
    if isinstance(result.exception, UsageError):
        return 2, f"{result.output}error: {result.exception}"
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return result.exit_code, result.output
