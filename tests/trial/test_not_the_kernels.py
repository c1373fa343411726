"""What the machine or the harness lacks is no failure of the kernel, whatever a message says."""

import json

import pytest
import torch
import torch.distributed as dist
from checking import cli, declare, kinds, search, write_ops

pytestmark = pytest.mark.usefixtures("in_tmp")


def double(x):
    return x * 2


def reduced_over_ranks(x):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def says_so(text):
    def kernel(x):
        raise RuntimeError(text)

    return kernel


@pytest.mark.filterwarnings("ignore:.*NCCL")
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (reduced_over_ranks, "NCCL"),
        (lambda x: (x.to("cuda:1") * 2).to(x.device), "it uses cuda:1"),
        (lambda x: torch.empty(1 << 60, dtype=torch.uint8, device=x.device), "out of memory"),
        (lambda x: bytearray(1 << 60), "out of memory"),
    ],
)
def test_what_the_machine_lacks_is_unchecked(kernel, reason):
    result = search(declare(kernel, double), examples=2)
    assert result.status == "unchecked" and reason in result.unchecked[0]


@pytest.mark.parametrize("text", ["out of memory", "[enforce fail at alloc_cpu.cpp:1]", "NCCL"])
def test_the_words_of_an_error_decide_nothing(text):
    raising = says_so(text)
    op = declare(lambda x: raising(x) if len(x) > 40 else x + x, double, workloads=[{"n": 64}])
    assert kinds(search(op, examples=2)) == ["exception"]


OPS = """
import signal
from kernelgauge.bridge.triton.child import in_child

compiled = []

def slow_to_compile(x):
    if not compiled:
        compiled.append(in_child(lambda: time.sleep(7) or {}))
    return x * 2

def hangs_after_a_compile(x):
    in_child(dict)
    time.sleep(1000)

def killed(x):
    os.kill(os.getpid(), signal.SIGKILL)

def often_aborts(x):
    return os.abort() if len(x) % 2 else x * 2

for kernel in (slow_to_compile, hangs_after_a_compile, killed, often_aborts):
    known = [kg.known("a reason", kind="crash")] if kernel is often_aborts else []
    kg.op(name=kernel.__name__, kernel=kernel, reference=lambda x: x * 2, known=known,
          params={"n": kg.size(1, 99)}, dtypes=["float32"])(lambda make, n: {"x": make.tensor(n)})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "examples", "status", "words"),
    [
        ("slow_to_compile", 2, "passed", ""),
        ("hangs_after_a_compile", 2, "failed", "the kernel did not return"),
        ("killed", 2, "unchecked", "out of memory"),
        ("often_aborts", 40, "unchecked", "Give it a narrower `when`"),
    ],
)
def test_a_lost_worker_is_blamed_only_for_what_the_kernel_did(
    name, examples, status, words, in_tmp
):
    target = f"{write_ops(in_tmp / 'ops.py', OPS)}::{name}"
    _, output = cli("check", target, f"--examples={examples}", "--timeout=5", "--json=out.json")
    [op] = json.loads((in_tmp / "out.json").read_text())["ops"]
    assert (op["status"], words in output) == (status, True), output
