"""The declarations of Liger's kernels in examples/ pass, forward and backward."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")

OPS = ["liger_layer_norm", "liger_rms_norm", "liger_rope", "liger_swiglu"]


@pytest.mark.long
def test_the_examples_pass(pytestconfig, tmp_path):
    files = [pytestconfig.rootpath / "examples" / f"{op}.py" for op in OPS]
    command = ["check", *files, "--device=cpu", "--examples=5", "--seed=0", "--json=out.json"]
    done = subprocess.run(
        [sys.executable, "-c", "from kernelgauge.cli import main; main()", *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out.json").read_text())["ops"]
    assert sorted(result["name"] for result in results) == OPS
