"""On a GPU no hook sees an extension's launches, so a trace with no reference cannot pass."""

import subprocess
import sys

import pytest
from locations import EXAMPLES

SCRIPT = """
import ctypes, sys
sys.path.insert(0, sys.argv[1])
import soft_clip, torch
soft_clip.soft_clip(torch.ones(4, device="cuda"))
ctypes.CDLL(sys.argv[2])
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("section", "code"), [(".nv_fatbin", 3), (".other", 0)])
def test_a_library_with_device_code_is_unchecked(tmp_path, section, code):
    source = f'__attribute__((section("{section}"), used)) const char code[] = "code";'
    library = tmp_path / "libmine.so"
    subprocess.run(
        ["g++", "-shared", "-xc++", "-", "-o", library], input=source.encode(), check=True
    )
    command = [sys.executable, "-c", SCRIPT, EXAMPLES / "real_runs", library]
    done = subprocess.run(
        [sys.executable, "-m", "kernelgauge", "trace", "--", *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    output = done.stdout + done.stderr
    assert (done.returncode, "CUDA kernels of libmine.so" in output) == (code, bool(code)), output
