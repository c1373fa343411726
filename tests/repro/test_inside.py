import re

import numpy as np
import pytest
import torch
from checking import cli, write_ops

from kernelgauge.cli.errormap import text_map
from kernelgauge.engines.ttir.engine import TtirEngine

OPS = """
import triton, triton.language as tl

@triton.jit
def _doubled(v):
    x = v * 2
    return x

@triton.jit
def _running_sums(X, Y, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * n + cols, mask=cols < n + (n == 6))  # loads
        total += _doubled(x) / 2
        if row == 5 and start == 4:
            total = total + 1
        tl.store(
            Y + row * n + cols, total, mask=cols < n  # stores
        )

def kernel(x):
    y = torch.empty_like(x)
    _running_sums[(x.numel() // x.shape[-1],)](x, y, x.shape[-1], 4)
    return y

def reference(x):
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % 4))
    return padded.unflatten(-1, (-1, 4)).cumsum(-2).flatten(-2)[..., : x.shape[-1]]

@kg.op(kernel=kernel, reference=reference)
def running_sums(make):
    return {"x": make.tensor(1, 1, 4)}
"""
X = torch.arange(96.0).view(2, 4, 12)


@pytest.fixture
def repro(in_tmp):
    """Runs the command on a dump. `@word` stands for the line that ends in that comment."""
    lines = write_ops(in_tmp / "sums.py", OPS).read_text().splitlines()
    places = {f"@{text.partition('# ')[2]}": f"sums.py:{at}" for at, text in enumerate(lines, 1)}

    def run(*options, x=X, stdin=None):
        torch.save({"x": x}, "dump.pt")
        options = [places.get(option, option) for option in options]
        return cli("repro", "dump.pt", "--target", "sums.py", *options, stdin=stdin)[1]

    return run


def has_row(output, *cells):
    return re.search(r"^  " + r" +".join(cells), output, re.MULTILINE)


def test_the_failing_program_is_shown_at_the_visit_that_stored_the_error(repro):
    output = repro("--print", "@stores", "--tiles", "tiles.npz")
    table = output.partition("Program (5, 0, 0) of _running_sums")[2]
    assert "3 times. This is visit 2" in table
    assert has_row(table, "total", r"\d+", r"float32\[4\]", "125, 127, 129, 131", "the same")
    assert has_row(table, "x", r"\d+", r"float32\[4\]", "64, 65, 66, 67")  # not the helper's
    assert len(table.splitlines()) < 30
    tiles = np.load("tiles.npz")
    assert tiles["cols"].tolist() == [4, 5, 6, 7]
    assert tiles["total.float64"].tolist() == [125, 127, 129, 131]


def test_another_program_and_visit_can_be_picked(repro):
    output = repro("--print", "@loads", "--program", "1", "--visit", "3")
    assert has_row(output, "x", r"\d+", r"float32\[4\]", "20, 21, 22, 23")
    assert "it has no (9, 0, 0)" in repro("--print", "--program", "9")


def test_a_fault_shows_the_addresses_that_led_to_it(repro):
    output = repro("--print", x=torch.ones(2, 6))
    assert "Program (1, 0, 0)" in output
    assert has_row(output, "pointer", r"pointer\[4\]", r"X \+ 10, 11, 12, 13")


def test_the_debugger_steps_through_the_kernel(repro):
    commands = "p 'first', x.tolist()\nn\nc\np 'next', x.tolist(), int(start)\nq\n"
    output = repro("--pdb", "--at", "@loads", stdin=commands)
    assert "('first', [64.0, 65.0, 66.0, 67.0])" in output
    assert "-> x = v * 2" in output
    assert "('next', [68.0, 69.0, 70.0, 71.0], 8)" in output


def test_an_engine_that_shows_no_variables_says_so(repro, monkeypatch):
    monkeypatch.setattr(TtirEngine, "offers_observer", False)
    assert "does not show a kernel's variables" in repro("--print")


def test_tiles_replace_only_earlier_tiles(repro):
    np.savez("weights.npz", w=np.ones(3))
    assert "would overwrite" in repro("--tiles", "weights.npz")


def test_a_map_keeps_the_axes_apart(repro, in_tmp):
    ratio = torch.zeros(2, 3, 4, 5)
    ratio[:, 1, :, 4] = 50
    lines = [line.plain.split("  (")[0] for line in text_map(ratio)]
    assert lines[:4] == ["dim 0  XX", "dim 1  .X.", "dim 2  XXXX", "dim 3  ....X"]
    assert lines[4:6] == ["the worst plane, [0, 1, :, :]:", "....X"]
    repro("--map", "map.svg")
    assert "[1, :, :]" in (in_tmp / "map.svg").read_text()
