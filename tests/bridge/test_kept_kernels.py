"""On a card, a launch through a `CompiledKernel` that a library has kept is the op's too."""

import pytest
import torch
import triton
from card_jobs import search_on_card
from checking import declare, kinds
from host_kernels import add_one_kernel

import kernelgauge as kg

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("in_tmp")]


@pytest.mark.parametrize(("falls_back_at", "found"), [(None, []), (5, ["fallback"])])
def test_a_kept_kernel_is_no_fallback(falls_back_at, found):
    kept = {}

    def kernel(x):
        if len(x) == falls_back_at:
            return x + 1
        x, out = x.clone(), torch.empty_like(x)
        if kept:
            kept["kernel"][(1, 1, 1)](x, out, len(x), 16)
        else:
            kept["kernel"] = add_one_kernel[(1,)](x, out, len(x), 16)
        return out

    op = declare(
        kernel,
        lambda x: x + 1,
        lambda make, n: {"x": make.tensor(n, contiguous=True)},
        params={"n": kg.size(2, 8)},
        cases=[{"n": 3}, {"n": 5}],
        dtypes=["float32"],
        must_launch=True,
    )
    result = search_on_card(op, examples=1)
    assert kinds(result) == found and not result.unchecked
    assert not triton.knobs.runtime.launch_enter_hook.calls
