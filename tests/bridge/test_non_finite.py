"""Which launch made a NaN or an infinity, and at which line."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

from kernelgauge import bridge
from kernelgauge.engines.core.engine import Engine
from kernelgauge.engines.ttir import non_finite
from kernelgauge.engines.ttir.engine import TtirEngine
from kernelgauge.model.errors import KernelFault
from kernelgauge.model.findings import Kind

INF, NAN = float("inf"), float("nan")


@triton.jit
def _rows(x_ptr, y_ptr, cols, kept, FORMULA: tl.constexpr):
    at = tl.arange(0, 8)
    row = tl.program_id(0) * cols + at
    x = tl.load(x_ptr + row, mask=at < cols, other=-float("inf")).to(tl.float32)
    if FORMULA == "tanh":
        grown = tl.exp(2 * x)
        y = (grown - 1) / (grown + 1)
    elif FORMULA == "sigmoid, then log":
        sigmoid = 1 / (1 + tl.exp(-x))
        y = tl.log(sigmoid)
    elif FORMULA == "sigmoid":
        y = 1 / (1 + tl.exp(-x))
    elif FORMULA == "mask":
        y = 0.5 * x + tl.where(at < kept, 0.0, -float("inf"))
    elif FORMULA == "empty logsumexp":
        masked = tl.where(at < kept, x, -float("inf"))
        y = 0 * at + tl.max(masked) + tl.log(tl.sum(tl.exp(masked)))
    elif FORMULA == "softmax":
        shifted = x - tl.max(x)
        y = tl.exp(shifted) / tl.sum(tl.exp(shifted))
    elif FORMULA == "discarded":
        y = tl.where(x > 0, tl.log(x), 0.0)
    else:
        y = x * x
    tl.store(y_ptr + row, y, mask=at < cols)


def launch(formula, values, dtype=torch.float32, kept=0, in_place=False):
    """The line that is blamed, or None, and the gaps. The output has padding."""
    with bridge.session("cpu", emulation=bridge.Emulation(finds_non_finite=True)) as session:
        x = torch.tensor(values, dtype=dtype).reshape(-1, len(values[0]))
        y = x if in_place else torch.empty(len(x) + 1, x.shape[1], dtype=dtype)
        try:
            _rows[(len(x),)](x, y, x.shape[1], kept, formula)
        except KernelFault as fault:
            assert fault.kind is Kind.NON_FINITE
            source = fault.source
            return linecache.getline(source.file, source.line) if source else str(fault), []
    return None, session.gaps


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("formula", "values", "dtype", "line"),
    [
        ("tanh", [[1, 2], [3, 60]], torch.float32, "tl.exp(2 * x)"),
        ("tanh", [[1, 6e4]], torch.bfloat16, "tl.exp(2 * x)"),
        ("tanh", [[NAN, 60]], torch.float32, "tl.exp(2 * x)"),
        ("sigmoid, then log", [[1, -200]], torch.float32, "tl.log(sigmoid)"),
        ("softmax", [[1, 2], [-INF, -INF]], torch.float32, "x - tl.max(x)"),
        ("square", [[1, 300]], torch.float16, "tl.store"),
    ],
)
def test_the_line_that_makes_it_is_blamed(formula, values, dtype, line, in_place):
    assert line in launch(formula, values, dtype, in_place=in_place)[0]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("formula", "values"),
    [
        ("tanh", [[1, 2, 3]]),
        ("tanh", [[1, NAN, INF]]),
        ("sigmoid", [[-200, 200]]),
        ("mask", [[1, 2, 3]]),
        ("empty logsumexp", [[1, 2, 3]]),
        ("softmax", [[1, -INF, 3]]),
        ("softmax", [[-INF, -INF], [INF, 1]]),
        ("discarded", [[-1, 0, NAN]]),
        ("square", [[-INF, 1e19, 1e19, 1e19, 1e19]]),
    ],
)
def test_masks_padding_and_what_it_was_given_are_no_alarm(formula, values, in_place):
    assert launch(formula, values, in_place=in_place) == (None, [])


def test_an_engine_that_cannot_follow_values_passes_nothing_that_it_cannot_tell(monkeypatch):
    monkeypatch.setattr(TtirEngine, "follow_non_finite", Engine.follow_non_finite)
    assert "tl.exp(2 * x)" in launch("tanh", [[1, 60]])[0]
    monkeypatch.setattr(TtirEngine, "run_exactly", Engine.run_exactly)
    assert "The line is not known" in launch("tanh", [[1, 60]])[0]
    for formula, values in [("mask", [[1, 2]]), ("tanh", [[NAN, 60]])]:
        line, gaps = launch(formula, values)
        assert (line, "unknown origin" in gaps[0]) == (None, True)


def test_a_large_launch_is_emulated_from_the_programs_near_the_first_bad_element(monkeypatch):
    monkeypatch.setattr(non_finite, "BATCH_ELEMENTS", 8)
    monkeypatch.setattr(non_finite, "_MOST_WORK", 300)
    assert "tl.exp" in launch("tanh", [[1]] * 150 + [[60]] + [[1]] * 50)[0]
    assert "too large" in launch("mask", [[1]] * 200)[1][0]


@triton.jit
def _square_through_table(table):
    pointer = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(pointer, tl.load(pointer) * tl.load(pointer))


def test_memory_behind_a_table_of_addresses_is_watched_and_written_once():
    with bridge.session("cpu", emulation=bridge.Emulation(finds_non_finite=True)):
        x = torch.tensor([2.0**40])
        table = torch.tensor([x.data_ptr()])
        _square_through_table[(1,)](table)
        assert x.item() == 2.0**80
        with pytest.raises(KernelFault, match="makes infinity out of finite values"):
            _square_through_table[(1,)](table)
