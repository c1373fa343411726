import os
import sys

import pytest

# Many of the ops in these folders must fail, so other tests run them.
collect_ignore = ["faults", "inputs", "released"]

# What the quick tier leaves out: these start processes, compile, or search many ops in full.
SLOW = (
    "tests/bench/test_bench.py",
    "tests/bench/test_regressions.py",
    "tests/bridge/cuda/test_builds.py",
    "tests/bridge/cuda/test_calls.py",
    "tests/bridge/cuda/test_failed_builds.py",
    "tests/bridge/cuda/test_stand_in.py",
    "tests/bridge/cuda/test_verdicts.py",
    "tests/bridge/test_plugin.py",
    "tests/card/",
    "tests/check/test_extension.py",
    "tests/check/test_sanitizer.py",
    "tests/check/test_sharing.py",
    "tests/cli/",
    "tests/judge/test_cases.py",
    "tests/judge/test_exact_run.py",
    "tests/judge/test_precision.py",
    "tests/judge/test_verdicts.py",
    "tests/kernels/",
    "tests/measure/costs/test_resources.py",
    "tests/plugin/",
    "tests/reports/test_browser.py",
    "tests/repro/test_inside.py",
    "tests/repro/test_real_calls.py",
    "tests/test_examples.py",
    "tests/test_faults.py",
    "tests/test_liger.py",
    "tests/test_one_verdict.py",
    "tests/test_released.py",
    "tests/trace/",
    "tests/trial/test_guard_bands.py",
    "tests/trial/test_hardware_faults.py",
    "tests/trial/test_known.py",
    "tests/trial/test_native_workloads.py",
    "tests/workers/test_fleet.py",
    "tests/workers/test_isolation.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW) or item.get_closest_marker("long"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    on_stand_in = "STAND_IN_CARD_LIBRARY" in os.environ
    if item.get_closest_marker("stand_in") and not on_stand_in:
        pytest.skip("needs the stand-in card: python tests/card/run.py pytest -m gpu")
    if item.get_closest_marker("real_card") and on_stand_in:
        pytest.skip("needs a real card")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    """Run in an empty folder, so that bundles and imports stay out of the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.fixture
def cxx():
    """Skip the test on a machine with no C++ compiler, which the PTX engine needs."""
    from kernelgauge.engines.core.native import find_compiler
    from kernelgauge.model.errors import Unsupported

    try:
        return find_compiler()
    except Unsupported as error:
        pytest.skip(str(error))


@pytest.fixture
def nvcc():
    """Skip the test on a machine with no nvcc or no C++ compiler."""
    from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
    from kernelgauge.model.errors import Unsupported

    try:
        return find_toolkit().nvcc
    except Unsupported as error:
        pytest.skip(str(error))
