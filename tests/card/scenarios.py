"""Behaviours that each need a process of their own. test_run.py runs this on two small cards.

As in kernelgauge's fork server, torch is imported once, and each scenario runs in a fork.
"""

import contextlib
import multiprocessing
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import kernelgauge as kg

MIB = 1 << 20
FORKS = multiprocessing.get_context("fork")


def passes_in_a_fork(function, *arguments):
    process = FORKS.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


@triton.jit
def _copy_one(source_ptr, target_ptr, offset):
    value = tl.load(source_ptr + offset)
    tl.device_assert(value > 0)
    tl.store(target_ptr, value)


@triton.jit
def _follow(table_ptr):
    tl.store(tl.load(table_ptr).to(tl.pointer_type(tl.float32)), 1.0)


def on_card(*values, device="cuda"):
    return torch.tensor(values, device=device)


def sees(visible, physical_cards):
    listed = subprocess.check_output(["nvidia-smi", "-L"], text=True).splitlines()
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert torch.cuda.device_count() == len(physical_cards)
    torch.cuda.init()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert torch.cuda.device_count() == len(physical_cards)
    for device, physical in enumerate(physical_cards):
        assert f"GPU-{torch.cuda.get_device_properties(device).uuid}" in listed[physical]


def backward_on_the_host():
    torch.ones(2, requires_grad=True).sum().backward()


def is_a_cpu_build_with_no_card_visible():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not torch.cuda.is_available() and not torch.backends.cuda.is_built()
    assert torch.accelerator.current_accelerator() is None
    with pytest.raises(AssertionError, match="not compiled with CUDA"):
        on_card(1.0)
    backward_on_the_host()
    assert passes_in_a_fork(backward_on_the_host)
    with kg.emulate():
        x = on_card(1.0, 2.0)
        _copy_one[(1,)](x, x, 1)
        assert x.tolist() == [2, 2]


def does_not_survive_a_fork():
    def is_refused():
        with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
            torch.cuda.init()

    assert torch.cuda.is_available()
    assert passes_in_a_fork(is_refused)


def shares_memory_with_other_processes():
    ours, theirs = FORKS.Pipe()

    def hold_memory():
        torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")  # The cache keeps it.
        theirs.send("held")
        theirs.recv()

    neighbour = FORKS.Process(target=hold_memory, daemon=True)
    neighbour.start()
    theirs.close()
    ours.recv()
    assert torch.cuda.mem_get_info() == (56 * MIB, 256 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda:1")
    neighbour.kill()
    neighbour.join()
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")


def is_apart_from_the_memory_of_the_host():
    on_card(1.0)
    held = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (held + 50 * MIB, resource.RLIM_INFINITY))
    torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")


def ends_the_context(code, fault):
    x = on_card(1.0)
    fault()  # This returns, since the error is asynchronous.
    for later_call in (torch.cuda.synchronize, x.sin, torch.cuda.synchronize):
        with pytest.raises(torch.AcceleratorError) as caught:
            later_call()
        assert caught.value.error_code == code


def survives_an_error_of_shapes():
    with contextlib.suppress(IndexError):
        on_card(1.0).index_select(3, on_card(0))
    torch.cuda.synchronize()


def replay_a_bad_index():
    x, index, graph = on_card(1.0), on_card(5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x[index]
    torch.cuda.synchronize()
    graph.replay()


ASSERTS = {
    "device_assert": lambda: _copy_one[(1,)](on_card(0.0), on_card(0.0), 0, debug=True),
    "binary_cross_entropy": lambda: F.binary_cross_entropy(on_card(2.0), on_card(1.0)),
    "multinomial": lambda: on_card(-1.0, 1.0).multinomial(1),
    "index": lambda: on_card(1.0)[on_card(5)],
    "index_put": lambda: on_card(1.0).index_put_((on_card(5),), on_card(1.0)),
    "gather": lambda: on_card(1.0).gather(0, on_card(5)),
    "scatter": lambda: on_card(1.0).scatter_(0, on_card(5), 1.0),
    "nll_loss": lambda: F.nll_loss(on_card([1.0]), on_card(5)),
    "embedding": lambda: F.embedding(on_card(5), on_card([1.0])),
    "_assert_async": lambda: torch._assert_async(on_card(0), "a message"),
    "an index in a replay": replay_a_bad_index,
}
HOST = torch.ones(1)
ILLEGAL_ADDRESSES = {
    "a far offset": lambda: _copy_one[(1,)](on_card(1.0), on_card(1.0), 1 << 30),
    "a host address": lambda: _follow[(1,)](on_card(HOST.data_ptr())),
    "another device": lambda: _copy_one[(1,)](on_card(1.0, device="cuda:1"), on_card(1.0), 0),
}
SCENARIOS = {
    "reordered cards": (sees, "1,0", [1, 0]),
    "one card": (sees, "1", [1]),
    "no card": (is_a_cpu_build_with_no_card_visible,),
    "fork": (does_not_survive_a_fork,),
    "shared memory": (shares_memory_with_other_processes,),
    "a limit on the host": (is_apart_from_the_memory_of_the_host,),
    "an error of shapes": (survives_an_error_of_shapes,),
    **{name: (ends_the_context, 710, fault) for name, fault in ASSERTS.items()},
    **{name: (ends_the_context, 700, fault) for name, fault in ILLEGAL_ADDRESSES.items()},
}

if __name__ == "__main__":
    # Each fork would otherwise import these at its first launch or backward pass.
    import torch.fx.experimental.symbolic_shapes
    import triton.experimental.gluon.nvidia.hopper
    from stand_in_card import launcher  # noqa: F401

    failed = [name for name, call in SCENARIOS.items() if not passes_in_a_fork(*call)]
    sys.exit(f"These scenarios failed: {failed}" if failed else 0)
