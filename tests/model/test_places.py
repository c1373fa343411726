import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import kernelgauge
from kernelgauge.model.places import is_users_file

HARNESS, TORCH = Path(kernelgauge.__file__).parent, Path(torch.__file__).parent


@pytest.mark.parametrize(
    "file",
    [
        "/project/mylib/triton/act.py",
        "/project/tests/torch/test_act.py",
        "/project/hypothesis/importlib/act.py",
        f"{TORCH}vision/ops.py",
        f"{TORCH.parent}/mylib/triton/language/act.py",
        f"{HARNESS}_ops/act.py",
        f"{HARNESS}/kernels/_swiglu.py",
        "<string>",
    ],
)
def test_a_name_in_the_path_does_not_make_a_file_a_librarys(file):
    assert is_users_file(file)


def test_python_torch_triton_and_the_harness_are_not_the_users():
    files = [module.__file__ for module in (contextlib, torch.nn, triton.language, kernelgauge)]
    assert not any(map(is_users_file, [*files, "<frozen importlib._bootstrap>"]))


def test_asking_imports_neither_torch_nor_triton():
    code = (
        "import sys; from kernelgauge.model.places import is_users_file;"
        f"assert not is_users_file({torch.__file__!r});"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
