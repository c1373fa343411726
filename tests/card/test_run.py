"""run.py as a command, and what the card does across processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]

HERE = Path(__file__).parent


def run(folder, *arguments, **variables):
    environment = {**os.environ, **variables}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, HERE / "run.py", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_visibility_forks_shared_memory_and_sticky_errors(tmp_path):
    result = run(tmp_path, "--memory", "0.25", "python", HERE / "scenarios.py")
    assert result.returncode == 0, result.stderr


def test_a_command_keeps_its_exit_code_and_its_sitecustomize_and_imports_no_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("CODE = 7")
    script = "import sys, sitecustomize; print('torch' in sys.modules); exit(sitecustomize.CODE)"
    result = run(tmp_path, "python", "-P", "-c", script, PYTHONPATH=str(tmp_path), PATH="")
    assert (result.returncode, result.stdout) == (7, "False\n"), result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a command"),
        (["--cards", "0", "python"], "--cards must be"),
        (["--memory", "nan", "python"], "--memory must be"),
        (["no-such-program"], "cannot run no-such-program"),
    ],
)
def test_bad_arguments_get_a_clear_error(tmp_path, arguments, message):
    result = run(tmp_path, *arguments)
    assert result.returncode != 0
    assert message in result.stderr and "Traceback" not in result.stderr


def test_no_compiler_gets_a_clear_error(tmp_path):
    result = run(tmp_path, "python", XDG_CACHE_HOME=str(tmp_path), PATH="")
    assert (result.returncode, "g++, which is not on PATH" in result.stderr) == (2, True)


def test_a_cuda_build_of_torch_gets_a_clear_error(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.13.0+cu130'\ncuda = '13.0'")
    result = run(tmp_path, "python", PYTHONPATH=str(tmp_path))
    assert (result.returncode, "Install a CPU build of torch" in result.stderr) == (2, True)
    result = run(tmp_path, "--or-real", sys.executable, "-c", "exit(7)", PYTHONPATH=str(tmp_path))
    assert (result.returncode, "there is no stand-in card" in result.stderr) == (7, True)
