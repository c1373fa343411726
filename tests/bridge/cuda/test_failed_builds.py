"""What `kernelgauge check` says when an extension cannot be built."""

import pytest
from checking import declare, kinds, search
from projects import kernelgauge, write

from kernelgauge.bridge.cuda import stand_in
from kernelgauge.engines.core.native import build_library

LOAD = "load_inline('scale', '', 'typo', is_python_module={is_module}, no_implicit_headers=True)"
OPS = """
import kernelgauge as kg
from torch.utils.cpp_extension import load_inline

try:
    extension = {load}
except Exception:
    extension = None


def falls_back(x):
    try:
        return extension.double(x)
    except Exception:
        return x + x


def build(make, n):
    return {{"x": make.tensor(n)}}


SPEC = dict(reference=lambda x: x * 2, params={{"n": kg.size(1, 9)}}, dtypes=["float32"])
with_it = kg.op(name="with_it", kernel=falls_back, **SPEC)(build)
without_it = kg.op(name="without_it", kernel=lambda x: x + x, **SPEC)(build)
"""


def test_with_no_compiler_no_fallback_passes_and_other_ops_do(tmp_path, monkeypatch):
    files = {"module.py": True, "operators.py": False}
    texts = {name: OPS.format(load=LOAD.format(is_module=kind)) for name, kind in files.items()}
    write(tmp_path, texts)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    code, output = kernelgauge(tmp_path, "check", *files, "--examples=4", "--device=cpu", "-j1")
    assert (code, output.count("install g++")) == (3, 2), output
    assert "2 unchecked, 1 passed" in output


@pytest.mark.usefixtures("nvcc")
def test_a_stand_in_that_does_not_load_is_no_fault_of_the_kernel(tmp_path, monkeypatch):
    write(tmp_path, {"lacking.cpp": "extern int new_in_torch;\nint* address = &new_in_torch;"})
    lacking = build_library("lacking", [tmp_path / "lacking.cpp"])
    monkeypatch.setattr(stand_in, "library_path", lambda: lacking)

    def kernel(x):
        stand_in.library.__wrapped__()
        return 2 * x

    result = search(declare(kernel, lambda x: 2 * x), examples=2)
    assert kinds(result) == [] and "undefined symbol: new_in_torch" in str(result.unchecked)


@pytest.mark.long
@pytest.mark.usefixtures("nvcc")
def test_a_compile_error_shows_with_no_traceback(tmp_path):
    text = OPS.format(load="None") + LOAD.format(is_module=True)
    write(tmp_path, {"module.py": text})
    code, output = kernelgauge(tmp_path, "check", "module.py", "--device=cpu")
    assert (code, "cuda.cu(1): error" in output, "Traceback" in output) == (2, True, False), output
