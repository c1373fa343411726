import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from locations import EXAMPLES
from torch.utils import cpp_extension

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
def test_the_example_passes_and_an_overrun_of_its_own_allocation_is_named(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    code, output = check(tmp_path, "--device=cpu")
    assert (code, "1 workload in full" in output) == (0, True), output

    source = tmp_path / "row_scale.cpp"
    source.write_text(source.read_text().replace("  });\n", "  " + OVERRUN + "});\n"))
    code, output = check(tmp_path, "--device=cpu", "--dtype=float32")
    assert (code, "wrote 1 element past the end of result" in output) == (1, True), output


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.long
def test_its_cuda_twin_compiles(tmp_path):
    includes = [f"-I{folder}" for folder in cpp_extension.include_paths()]
    options = ["-std=c++20", "-arch=sm_90", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", *includes]
    options += [*cpp_extension.COMMON_NVCC_FLAGS, "--ptx", "-o", tmp_path / "twin.ptx"]
    subprocess.run(["nvcc", *options, EXAMPLE / "row_scale.cu"], check=True)
    assert "shfl.sync.bfly" in (tmp_path / "twin.ptx").read_text()


@pytest.mark.gpu
@pytest.mark.real_card
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_its_cuda_twin_passes_on_a_gpu(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    sanitize = ["--sanitize"] * bool(shutil.which("compute-sanitizer"))
    code, output = check(tmp_path, "--device=cuda", "--dtype=bfloat16", *sanitize)
    assert code == 0, output
