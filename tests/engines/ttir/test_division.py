"""An integer division by zero is a fault where its result is used, and nowhere else."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from emulated import launch, survey

import kernelgauge as kg
from kernelgauge.model.errors import KernelFault


@triton.jit
def _common_step(a, b):
    return a + b + a // (a + b) * 0


@triton.jit
def _divide(a_ptr, b_ptr, out_ptr, n, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    a, b = tl.load(a_ptr + at, at < n, 0), tl.load(b_ptr + at, at < n, 0)
    quotient = a // b
    if HOW == "a stored value":
        tl.store(out_ptr + at, quotient, at < n)
    elif HOW == "an address":
        tl.store(out_ptr + at, tl.load(a_ptr + quotient, at < n), at < n)
    elif HOW == "a mask":
        tl.store(out_ptr + at, 1, (at < n) & (quotient < 2))
    elif HOW == "a branch":
        if tl.max(tl.where(at < n, quotient, 0)) > 1:
            tl.store(out_ptr, 1)
    elif HOW == "a loop's bound":
        for step in range(tl.max(tl.where(at < n, quotient, 0))):
            tl.store(out_ptr + step, 1)
    elif HOW == "an atomic":
        tl.atomic_add(out_ptr + at, quotient, at < n)
    elif HOW == "remainder":
        tl.store(out_ptr + at, a % b, at < n)
    elif HOW == "hinted":
        tl.store(out_ptr + at, tl.max_contiguous(a % b, 1), at < n)
    elif HOW == "unsigned":
        tl.store(out_ptr + at, a.to(tl.uint64) // b.to(tl.uint64), at < n)
    elif HOW == "cdiv":
        tl.store(out_ptr + at, tl.cdiv(a, b), at < n)
    elif HOW == "constants":
        tl.store(out_ptr + at, at // tl.zeros([8], tl.int32) + 1)
    elif HOW == "summed":
        tl.store(out_ptr, tl.sum(quotient))
    elif HOW == "exp times zero":
        tl.store(out_ptr + at, tl.exp(quotient.to(tl.float32)) * b.to(tl.float32))
    elif HOW == "where":
        tl.store(out_ptr + at, tl.where(b != 0, quotient, -1))
    elif HOW == "times zero":
        tl.store(out_ptr, tl.sum(quotient * b))
    elif HOW == "float times zero":
        tl.store(out_ptr, tl.sum(quotient.to(tl.float32)[:, None] * b.to(tl.float32)[:, None]))
    elif HOW == "in a combiner":
        tl.store(out_ptr, tl.reduce(b, 0, _common_step))


def divide(how, divisors):
    """Five of the eight lanes are padding, with a divisor of zero."""
    a, b = (torch.tensor(values, dtype=torch.int32) for values in ([4, 5, 6], divisors))
    out = torch.zeros(8, dtype=torch.int32)
    launch(_divide, (1,), a, b, out, 3, HOW=how)
    return out.tolist()


def line_of(text):
    lines, first = inspect.getsourcelines(_divide.fn)
    return first + next(at for at, line in enumerate(lines) if text in line)


@pytest.mark.parametrize(
    "use", ["a stored value", "an address", "a mask", "a branch", "a loop's bound", "an atomic"]
)
def test_a_result_that_is_used_is_a_fault_and_padding_is_none(use):
    divide(use, [2, 3, 4])
    with pytest.raises(
        KernelFault, match=f"divides an integer by zero.*reaches {use} at"
    ) as caught:
        divide(use, [2, 0, 4])
    assert (caught.value.kind, caught.value.source.line) == ("uninitialized", line_of("a // b"))


@pytest.mark.parametrize(
    "how", ["remainder", "hinted", "unsigned", "cdiv", "constants", "summed", "exp times zero"]
)
def test_every_form_of_division_is_followed(how):
    with pytest.raises(KernelFault, match="divides an integer by zero") as caught:
        divide(how, [2, 0, 4])
    assert caught.value.source.file == __file__


@pytest.mark.parametrize(
    ("how", "first"),
    [("where", 2), ("times zero", 8), ("float times zero", 8), ("in a combiner", 6)],
)
def test_a_result_that_is_discarded_is_no_fault(how, first):
    assert divide(how, [2, 0, 4])[0] == first


def test_it_can_be_waived():
    a, out = torch.ones(3, dtype=torch.int32), torch.ones(8, dtype=torch.int32)
    waiver = {"uninitialized": "the caller ignores those"}
    with pytest.warns(UserWarning, match="Waived.*by zero"), kg.emulate(waive=waiver):
        _divide[(1,)](a, a * 0, out, 3, HOW="a stored value")


@triton.jit
def _grouped(x_ptr, size_ptr, rows, HOW: tl.constexpr):
    size = tl.load(size_ptr) if HOW == "loaded" else 65536 // rows
    group = (tl.program_id(0) // size) & 0xFFFF
    tl.store(x_ptr + group, 0, (size > 0) | (HOW != "masked"))


def survey_groups(how, rows):
    x, size = torch.empty(rows, device="meta"), torch.zeros(1, dtype=torch.int32)
    return survey(_grouped, (rows,), x, size, rows, HOW=how)


def test_a_dry_run_finds_a_divisor_that_is_zero_at_large_sizes():
    survey_groups("computed", 65536)
    survey_groups("masked", 65537)
    with pytest.raises(KernelFault, match=r"divides an integer by zero.*an address in x_ptr"):
        survey_groups("computed", 65537)


def test_a_dry_run_does_not_trust_a_loaded_zero():
    """An earlier launch, which a dry run skips, may have been going to write it."""
    survey_groups("loaded", 1024)
