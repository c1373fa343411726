"""A pass lists the constexpr branches that no case compiled, each with its condition."""

import torch
import triton
import triton.language as tl
from checking import declare, search

import kernelgauge as kg
from kernelgauge.check.results import OpResult
from kernelgauge.check.wording import detail_lines


@triton.jit
def _helper(x, NEGATE: tl.constexpr):
    if NEGATE:
        x = x * -1
    return x + 0.0


@triton.jit
def _options(x_ptr, out_ptr, n, SWAP: tl.constexpr, MODE: tl.constexpr, TWICE: tl.constexpr):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at, at < n)
    y = x + x
    if SWAP:
        y = x
    if MODE == "double":
        x = y
    elif MODE == "square":
        if TWICE:
            x = x * x
        x = x * x
    else:
        tl.static_assert(False)
    x = x * 1 if TWICE else _helper(x, False)
    tl.store(out_ptr + at, x, at < n)


def test_the_outermost_branches_are_named(in_tmp):
    def kernel(x, twice):
        out = torch.empty_like(x)
        _options[(1,)](x, out, len(x), False, "double", twice)
        return out

    def build(make, n, twice):
        return {"x": make.tensor(n, contiguous=True), "twice": twice}

    def conditions(choices):
        params = {"n": kg.size(1, 64), "twice": choices}
        part = search(declare(kernel, lambda x, twice: x * 2, build, params=params), examples=8)
        result = OpResult("op", "op", "", [part])
        return [branch.condition for branch in result.branches_never_compiled], result

    assert conditions([False, True])[0] == ["NEGATE", "SWAP", "MODE != 'double'"]
    named, result = conditions([False])
    assert named == ["NEGATE", "SWAP", "MODE != 'double'", "TWICE"]
    assert any(line.startswith("not run    if SWAP at ") for line in detail_lines(result))
