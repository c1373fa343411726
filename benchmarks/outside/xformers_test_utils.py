"""A pytest plugin in place of `tests/utils.py`, which the xFormers source distribution lacks."""

import sys
import types

import torch


def assert_allclose(actual, expected, msg=None, atol=1e-8, rtol=1e-5):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, check_dtype=False)


utils = sys.modules["tests.utils"] = types.ModuleType("tests.utils")
utils.assert_allclose, utils.disable_on_rocm = assert_allclose, lambda test: test
