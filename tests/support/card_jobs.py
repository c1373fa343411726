"""Jobs for workers on a card, for the tests that lose a CUDA context or need a second process."""

import fcntl
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checking import declare, search

import kernelgauge as kg
from kernelgauge.bridge.torch.dispatch import value_checks
from kernelgauge.generate.build import build_sample
from kernelgauge.model.case import Case
from kernelgauge.model.errors import ContextLost
from kernelgauge.trial.calls.fresh_run import fresh_run
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.run import run_trial
from kernelgauge.workers import device_lock, isolation, pool

CARD = torch.device("cuda")


def in_a_worker(work, job=None):
    """The job's result, and how often it had to start again."""
    messages = []
    result = pool.run_one(work, job, on_progress=lambda _, message: messages.append(message))
    return result, sum(isinstance(message, pool.Restarted) for message in messages)


def search_on_card(op, **settings):
    return search(op, **{"device": "cuda", "examples": 3, "probes": False, **settings})


def saturated(make, n):
    """The sigmoid of the first few is so near 1 that noise takes it beyond."""
    x = torch.cat([torch.linspace(14, 16, 8), make.tensor(64 * n, low=-1, high=1).float()])
    return {"x": x, "target": make.tensor(len(x), low=0, high=0.5).float()}


def cross_entropy(x, target):
    return F.binary_cross_entropy(x.sigmoid(), target, reduction="none")


def cross_entropy_op(kernel=cross_entropy):
    return declare(
        kernel, cross_entropy, saturated, params={"n": kg.size(1, 4)}, dtypes=["float32"]
    )


def beyond_the_end(x):
    return x.gather(0, torch.full_like(x, len(x), dtype=torch.long))


def double(x):
    return x * 2


def _asserts_in_a_capture(x):
    if torch.cuda.is_current_stream_capturing():
        beyond_the_end(x)
    return x * 2


def _wrong_above_two(x):
    return x * (3 if len(x) > 2 else 2)


def _refuses_small_cases(x):
    return beyond_the_end(x) if len(x) == 1 else x * 2


def _small(kernel, reference, **options):
    return declare(kernel, reference, params={"n": kg.size(1, 8)}, **options)


SEARCHES = {
    "noise": lambda: search_on_card(cross_entropy_op()),
    "wrong in noise": lambda: search_on_card(
        cross_entropy_op(lambda x, target: cross_entropy(x, target) * 2), examples=1
    ),
    "reference": lambda: search_on_card(_small(double, beyond_the_end)),
    "builder": lambda: search_on_card(
        declare(double, double, lambda make: {"x": beyond_the_end(make.tensor(4))}, params={})
    ),
    "property": lambda: search_on_card(
        _small(double, double, properties=[lambda _, out: beyond_the_end(out).isfinite()])
    ),
    "shrinking": lambda: search_on_card(
        _small(_wrong_above_two, _refuses_small_cases, cases=[{"n": 8}])
    ),
    "probe": lambda: search_on_card(
        _small(_asserts_in_a_capture, double, workloads=[{"n": 32}]), probes=True
    ),
}


def search_with_no_checks(job, emit):
    """Every operator is one that the harness does not know. Some have no form on the host."""
    name, tries_on_host = job
    value_checks._CHECKS.clear()
    if not tries_on_host:
        value_checks._try_on_host = lambda *arguments: None
    return SEARCHES[name]()


def call_with_no_pool(function, emit):
    """As in a user's own process, which nothing can start again."""
    isolation._link.send = None
    value_checks._CHECKS.clear()
    return function()


def hold_all_memory(folder, emit):
    """Take the card's memory in a trial, which ends once another process waits for the card."""
    with device_lock.shared(CARD):
        hoard = torch.empty(torch.cuda.mem_get_info()[0] - (4 << 20), dtype=torch.int8, device=CARD)
        emit("full")
        [queue] = Path(folder).glob("*.queue")
        with queue.open() as file:
            refusals = 0
            while refusals < 3:  # A process that merely passes through has the queue only briefly.
                is_free = device_lock._try_lock(file.fileno(), fcntl.LOCK_EX)
                fcntl.flock(file, fcntl.LOCK_UN)
                refusals = 0 if is_free else refusals + 1
                time.sleep(0.02)
        del hoard
    return torch.cuda.memory_reserved()


def after_an_assert_in_an_extra_run():
    op, platform = declare(beyond_the_end, double), Platform(CARD)
    sample = build_sample(op, Case({"n": 4}, torch.float32), CARD)
    with pytest.raises(ContextLost, match="the kernel failed an assertion"):
        fresh_run(op, sample, platform, draws_upstream=True)
    trial = run_trial(declare(double, double), sample, platform)
    return trial.findings, trial.unchecked


def asserting_kernel():
    with pytest.raises(AssertionError) as failure:
        kg.assert_matches(beyond_the_end, double, {"x": torch.ones(4, device=CARD)})
    return str(failure.value)
