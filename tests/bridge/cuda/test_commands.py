"""Each command runs an extension once, in a process of its own."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import pytest
from checking import declare, kinds, search
from cuda_inputs import FOLDER, line_with, load_extension, require_nvcc
from projects import kernelgauge, write

from kernelgauge.bridge.cuda.build.toolkit import find_toolkit

pytestmark = pytest.mark.slow

LIBRARY = """
from cuda_extension import extension

def add_bias(x, bias):
    return extension().add_bias(x, bias, IS_BROKEN)

def reference(x, bias):
    return x + bias
"""
PROGRAM = """
import torch
import library

def test_add_bias():
    x, bias = torch.randn(3, 20, device="cuda"), torch.randn(20, device="cuda")
    torch.testing.assert_close(library.add_bias(x, bias), x + bias)

if __name__ == "__main__":
    test_add_bias()
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x

size = 4096

def get_inputs():
    return [torch.rand(size)]

def get_init_inputs():
    return []
"""
SOLUTION = """
import torch
from cuda_extension import extension  # by way of cpp_extension

built = extension()

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return {}
"""
LINE = str(line_with("FAULT add_bias"))


@pytest.fixture
def run(tmp_path):
    load_extension()
    return lambda *arguments: kernelgauge(tmp_path, *arguments, path=FOLDER)


def write_project(folder, is_broken):
    library = LIBRARY.replace("IS_BROKEN", str(is_broken))
    write(folder, {"library.py": library, "test_it.py": PROGRAM})


def test_check_writes_a_bundle_that_repro_replays(run, tmp_path):
    targets = [f"{FOLDER / 'cuda_ops.py'}::add_bias_{twin}" for twin in ("broken", "fixed")]
    code, output = run("check", *targets, "--examples=5", "--device=cpu", "-j1", "--json=out.json")
    broken, fixed = json.loads((tmp_path / "out.json").read_text())["ops"]
    assert (code, broken["status"], fixed["status"]) == (1, "failed", "passed"), output
    assert (fixed["mode"], fixed["cuda_archs"]) == ("emulated", [800])
    assert "emulated with __CUDA_ARCH__ 800" in output
    code, output = run("repro", broken["findings"][0]["bundle"], "--device=cpu")
    assert (code, LINE in output.replace("\n", "")) == (1, True), output


@pytest.mark.long
@pytest.mark.parametrize("is_broken", [False, True])
def test_trace(run, tmp_path, is_broken):
    write_project(tmp_path, is_broken)
    pair = ["--kernel=library:add_bias", "--reference=library:reference"]
    for options in ([], pair):
        code, output = run("trace", *options, "--json=out.json", "--", sys.executable, "test_it.py")
        findings = json.loads((tmp_path / "out.json").read_text())["findings"]
        expected = (1, [LINE]) if is_broken else (0, [])
        assert (code, [finding["source"] for finding in findings]) == expected, output


OVERFLOWS = """
import torch
from cuda_extension import extension

extension().scale(torch.full((9,), 1e30, device="cuda"), 1e30)
"""


@pytest.mark.long
def test_trace_names_the_line_that_overflows(run, tmp_path):
    write(tmp_path, {"program.py": OVERFLOWS})
    code, output = run("trace", "--json=out.json", "--", sys.executable, "program.py")
    [finding] = json.loads((tmp_path / "out.json").read_text())["findings"]
    line = str(line_with("x[at] * factor", "runtime.cu"))
    assert (code, finding["kind"], finding["source"]) == (1, "non_finite", line), output


@pytest.mark.long
def test_capture(run, tmp_path):
    write_project(tmp_path, is_broken=False)
    code, output = run("capture", "--", sys.executable, "test_it.py")
    assert (code, "library:add_bias" in output) == (0, True), output
    options = ["--kernel=library:add_bias", "--reference=library:reference", "--out=ops.py"]
    code, output = run("capture", *options, "--", sys.executable, "test_it.py")
    assert code == 0, output
    assert "make.tensor" in (tmp_path / "ops.py").read_text()


@pytest.mark.long
@pytest.mark.parametrize("is_broken", [False, True])
def test_kg_emulate(run, tmp_path, is_broken):
    write_project(tmp_path, is_broken)
    path = os.pathsep.join([str(FOLDER), str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--kg-emulate", "test_it.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, LINE in done.stdout) == (int(is_broken), is_broken), done.stdout
    assert re.search(r"Launches emulated as on h100: 1\b", done.stdout)


@pytest.mark.long
@pytest.mark.parametrize(
    ("forward", "found"),
    [
        ("built.scale(x, 2)", []),
        ("built.scale(x, 2.1)", ["mismatch"]),
        ("[built.scale(x, 2), 2 * x][1]", ["fallback"]),
    ],
)
def test_kernelbench(run, tmp_path, forward, found):
    write(tmp_path, {"problem.py": PROBLEM, "solution.py": SOLUTION.format(forward)})
    options = ["--examples=5", "--device=cpu", "--json=out.json"]
    _, output = run("check", "--kernelbench", "problem.py", "solution.py", *options)
    [op] = json.loads((tmp_path / "out.json").read_text())["ops"]
    assert ([each["kind"] for each in op["findings"]], op["mode"]) == (found, "emulated"), output


ON_A_CARD = """
import torch
import kernelgauge as kg
from cuda_extension import extension

def kernel(x, bias):
    if not torch._C.TensorBase.is_cuda.__get__(x):
        return extension().add_bias(x, bias, True)
    out = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():  # as the real build writes, with no harm done
        return out.copy_(x + bias)

@kg.op(kernel=kernel, reference=lambda x, bias: x + bias, dtypes=["float32"])
def add_bias(make):
    return {"x": make.tensor(3, 20), "bias": make.tensor(20)}
"""


@pytest.mark.gpu
def test_beside_a_card_the_emulator_finds_what_the_card_hides(run, tmp_path):
    write(tmp_path, {"ops.py": ON_A_CARD})
    code, output = run("check", "ops.py", "--examples=4", "-j1", "--json=out.json")
    [op] = json.loads((tmp_path / "out.json").read_text())["ops"]
    assert (code, op["mode"]) == (1, "hardware"), output
    assert [(each["source"], each["engine"]) for each in op["findings"]] == [(LINE, "emulated")]


PREBUILT = """
#include <Python.h>

__global__ void kernel() {}

static PyObject* same(PyObject*, PyObject* x) {
  kernel<<<1, 1>>>();
  return Py_NewRef(x);
}

static PyMethodDef methods[] = {{"same", same, METH_O}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "prebuilt", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_prebuilt() {
  return PyModule_Create(&module);
}
"""


@pytest.mark.long
def test_a_binary_for_real_gpus_is_unchecked(in_tmp):
    require_nvcc()
    write(in_tmp, {"prebuilt.cu": PREBUILT})
    toolkit = find_toolkit()
    options = ["-shared", "-Xcompiler=-fPIC", f"-I{sysconfig.get_path('include')}"]
    options += [f"-L{toolkit.root / 'lib'}", "prebuilt.cu", "-o", "prebuilt.so"]
    subprocess.run([toolkit.nvcc, *options], check=True)
    sys.path.append(str(in_tmp))

    result = search(declare(lambda x: __import__("prebuilt").same(x), lambda x: 2 * x), examples=2)
    assert kinds(result) == [] and "same is in prebuilt.so" in result.unchecked[0]


def test_a_binary_whose_cuda_is_missing_is_unchecked():
    def kernel(x):
        raise ImportError("libc10_cuda.so: cannot open shared object file: No such file")

    result = search(declare(kernel, lambda x: x), examples=2)
    assert kinds(result) == [] and "a binary for real GPUs" in result.unchecked[0]
