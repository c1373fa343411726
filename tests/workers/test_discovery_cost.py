"""Finding ops takes the same work for each file, however many there are."""

import os
import sys

import pytest
from projects import write

from kernelgauge.bridge.torch.fake_cuda import custom_ops
from kernelgauge.workers.targets import discover

OP = """
import torch
import kernelgauge as kg

@torch.library.custom_op("{library}::double{index}", mutates_args=(), device_types="cuda")
def double(x: torch.Tensor) -> torch.Tensor:
    return x + x

kg.op(name="t{index}", kernel=double, reference=lambda x: 2 * x)(
    lambda make: {{"x": make.tensor(4)}}
)
"""
LAYOUTS = {
    "flat": lambda index: f"{index:03}.py",
    "mixed": lambda index: f"{index:03}/inner.py" if index % 2 else f"{index:03}.py",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_four_times_the_files_take_four_times_the_work(in_tmp, monkeypatch, layout):
    calls = []

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or real(*a, **k))

    def work(files):
        library = f"{layout}{files}"
        for index in range(files):
            text = OP.format(library=library, index=index)
            write(in_tmp / library, {f"{library}_{LAYOUTS[layout](index)}": text})
        calls.clear()
        assert len(discover([library])) == files
        return {name: calls.count(name) for name in ("stat", "access", "_forwarder")}

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    work(1)
    count(os, "stat")
    count(os, "access")
    count(custom_ops, "_forwarder")
    few, many = work(20), work(80)
    assert all(many[name] <= 5 * few[name] for name in few), (few, many)
