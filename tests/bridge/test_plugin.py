import pytest

CONFTEST = """
import torch

CAPABILITY = torch.cuda.get_device_capability()
"""

SUITE = """
import pytest
import torch
from conftest import CAPABILITY
from host_kernels import add_one

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

def test_right():
    assert CAPABILITY == (8, 0)
    assert add_one(torch.ones(4, device="cuda")).tolist() == [2] * 4

def test_stray():
    add_one(torch.ones(4, device="cuda"), n=5)

def test_swallowed():
    with pytest.raises(Exception):
        add_one(torch.ones(4, device="cuda"), n=5)
"""


@pytest.mark.parametrize("workers", ["0", "1"])
def test_an_unmodified_suite(pytester, pytestconfig, workers):
    pytester.makeini(f"[pytest]\npythonpath = {pytestconfig.rootpath / 'tests/support'}")
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("--kg-emulate", "--kg-gpu=a100", "-n", workers)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*KernelFault: *host_kernels.py:11: *x_ptr*",
            "Launches emulated as on a100: 3",
            "A test passed after catching this: *test_swallowed)",
        ]
    )


def test_an_unknown_gpu_is_a_usage_error(pytester):
    result = pytester.runpytest_subprocess("--kg-emulate", "--kg-gpu=v100")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*unknown GPU 'v100'*"])


def test_tritons_interpreter_is_refused(pytester, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = pytester.runpytest_subprocess("--kg-emulate")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*TRITON_INTERPRET is set*"])


def test_a_waived_kind_is_listed_and_fails_no_test(pytester, pytestconfig):
    pytester.makeini(f"[pytest]\npythonpath = {pytestconfig.rootpath / 'tests/support'}")
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess(
        "--kg-emulate", "--kg-waive=out_of_bounds=it is padded", "-k", "stray"
    )
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["Waived, since it is padded: *x_ptr*test_stray)"])


@pytest.mark.long
def test_code_that_reaches_into_torch_and_triton(pytester, pytestconfig):
    for file in (pytestconfig.rootpath / "tests/inputs/emulator").glob("test_*.py"):
        (pytester.path / file.name).write_text(file.read_text())
    pytester.runpytest_subprocess("--kg-emulate").assert_outcomes(passed=16)
