"""A search goes on past its first finding, and reports each cause once."""

import pytest
import torch
import triton
import triton.language as tl
from checking import declare, kinds, load, search
from locations import FAULTS

import kernelgauge as kg


@triton.jit
def _scale(x_ptr, out_ptr, n, factor, OVERREAD: tl.constexpr):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at, at < n + OVERREAD)
    tl.store(out_ptr + at, x * factor, at < n)


@triton.jit
def _shift(x_ptr, out_ptr, n, amount):
    at = tl.arange(0, 64)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) + amount, at < n)


def with_modes(kernel):
    def build(make, n, mode):
        return {"x": make.tensor(n, contiguous=True), "mode": mode}

    def reference(x, mode):
        return x * 2 if mode == "scale" else x + 1

    return declare(
        kernel, reference, build, params={"n": kg.size(1, 60), "mode": ["scale", "shift"]}
    )


def faulty(factor=2.0, amount=1.0, overread=0, raises_at=None):
    def kernel(x, mode):
        if len(x) == raises_at:
            raise IndexError("the largest size")
        out = torch.empty_like(x)
        if mode == "scale":
            _scale[(1,)](x, out, len(x), factor, overread)
        else:
            _shift[(1,)](x, out, len(x), amount)
        return out

    return with_modes(kernel)


def test_each_cause_is_reported_with_its_own_line_and_bundle(in_tmp):
    result = search(faulty(factor=3.0, amount=2.0, raises_at=60), goes_on=True)
    assert sorted(kinds(result)) == ["exception", "mismatch", "mismatch"]
    assert len({failure.finding.source for failure in result.failures}) == 3
    assert len({failure.bundle for failure in result.failures}) == 3
    assert {"n=1, mode='scale'", "n=1, mode='shift'"} < {each.case for each in result.failures}

    again = search(faulty(factor=3.0, amount=2.0, raises_at=60), goes_on=True, examples=1)
    assert sorted(kinds(again)) == sorted(kinds(result))


def test_a_stray_read_in_every_call_hides_no_wrong_value(in_tmp):
    op = declare(
        lambda x: faulty(factor=3.0, overread=1).kernel(x.contiguous(), "scale"),
        lambda x: x * 2,
        params={"n": kg.size(1, 60)},
    )
    result = search(op, goes_on=True)
    assert kinds(result) == ["out_of_bounds", "mismatch"]
    assert "from which this may follow" in result.failures[1].circumstances[-1]


def test_one_fault_is_reported_once(in_tmp):
    assert kinds(search(faulty(factor=3.0), goes_on=True)) == ["mismatch"]
    assert kinds(search(faulty(overread=1), goes_on=True)) == ["out_of_bounds"]


@pytest.mark.parametrize("name", ["softmax_without_shift", "load_add_store_race"])
def test_what_follows_from_a_fault_is_no_further_cause(name, in_tmp):
    result = search(load(f"{FAULTS / name}.py::broken"), goes_on=True, workloads=False)
    assert len(result.failures) == 1
