import sys

import pytest

# Many of the ops in these folders must fail, so other tests run them.
collect_ignore = ["faults", "released", "verdicts"]


def pytest_runtest_setup(item):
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
