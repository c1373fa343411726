import contextlib

import pytest
import torch

import kernelgauge as kg


@pytest.fixture
def cuda():
    """A GPU: the real one where there is one, or else the emulated one."""
    torch.manual_seed(0)
    with contextlib.nullcontext() if torch.cuda.is_available() else kg.emulate():
        yield
