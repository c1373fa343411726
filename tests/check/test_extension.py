import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cuda_inputs import require_nvcc
from locations import EXAMPLES
from projects import edit

OVERRUN = "if (rows) out.mutable_data_ptr<scalar_t>()[rows * cols] = 0;"
EXAMPLE = EXAMPLES / "extension"


def check(folder, *options):
    """In a process of its own, since a library of operators can be loaded only once."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(folder / ".build"), "PATH": path}
    command = [sys.executable, "-m", "kernelgauge", "check", "row_scale.py", "--examples=30"]
    done = subprocess.run(
        [*command, *options], cwd=folder, env=environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.long
def test_the_example_is_checked_as_cuda_with_no_gpu(tmp_path):
    require_nvcc()
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    code, output = check(tmp_path, "--device=cpu")
    assert (code, "emulated with __CUDA_ARCH__ 800" in output) == (0, True), output

    edit(tmp_path / "row_scale.cu", "if (x.numel() == 0) {", "if (false) {")
    code, output = check(tmp_path, "--device=cpu", "--dtype=float32")
    assert (code, "its grid (0, 1, 1) is empty" in output) == (1, True), output


@pytest.mark.long
def test_its_cpp_twin_passes_and_an_overrun_of_its_own_allocation_is_named(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "row_scale.py", "WITH_CUDA = ", "WITH_CUDA = False and ")
    code, output = check(tmp_path, "--device=cpu")
    assert (code, "cases on the CPU" in output) == (0, True), output

    edit(tmp_path / "row_scale.cpp", "  });\n", "  " + OVERRUN + "});\n")
    code, output = check(tmp_path, "--device=cpu", "--dtype=float32")
    assert (code, "wrote 1 element past the end of result" in output) == (1, True), output


@pytest.mark.gpu
@pytest.mark.real_card
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_it_passes_on_a_gpu(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    sanitize = ["--sanitize"] * bool(shutil.which("compute-sanitizer"))
    code, output = check(tmp_path, "--device=cuda", "--dtype=bfloat16", *sanitize)
    assert code == 0, output
