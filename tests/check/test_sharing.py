"""A long search takes up idle cores, and its cases and its result are those of `-j 1`."""

import importlib
import os
import select
from dataclasses import replace
from pathlib import Path

import pytest
from checking import kinds, write_ops

from kernelgauge.check.cases import budget
from kernelgauge.check.scheduler import CheckRun
from kernelgauge.check.settings import CheckSettings
from kernelgauge.workers import cores, modules, pool, targets
from kernelgauge.workers.catalog import OpSummary

pytestmark = pytest.mark.skipif(
    pool.Start.like_this_process() is not pool.Start.FORK, reason="CUDA does not survive a fork"
)

# The builder logs each case with its process. `late` holds once a process has built nine.
OPS = """
import multiprocessing, signal
from hypothesis import strategies as st
from host_kernels import add_one

seen = []

def in_fork():
    return multiprocessing.parent_process().pid != {test}

def kernel(x, n):
    late = len(seen) > 8
    {fault}
    return {result}

@kg.op(
    kernel=kernel,
    reference=lambda x, n: x + 1,
    params={{"n": kg.size(0, 40), {params}}},
    dtypes=["float32"],
    {options}
)
def plus_one(make, n, **others):
    x = make.tensor(n, grad={grad})
    seen.append(n)
    with open("log", "a") as log:
        print(os.getpid() * in_fork(), n, x.stride(), x.requires_grad, x.sum().item(), file=log)
    return {{"x": x, "n": n}}
"""
BAD = "(not x.is_contiguous())"  # which no opening case is


@pytest.fixture(autouse=True)
def _long_searches(in_tmp, monkeypatch):
    """Each search counts as long, and waits for its core so that no clock decides who runs what."""
    for name in ("torch.fx.experimental.symbolic_shapes", "kernelgauge.check.search"):
        importlib.import_module(name)  # Otherwise each worker would.
    real = cores.borrow

    def borrow():
        if not real() and cores._link.grants is not None:
            cores._link.grants.poll(60)
        return real()

    monkeypatch.setattr(budget, "_WORK", 1e-9)
    monkeypatch.setattr(cores, "borrow", borrow)


def write(fault="", result="x + 1", params="", options="", grad=True):
    text = OPS.format(
        test=os.getpid(), fault=fault, result=result, params=params, options=options, grad=grad
    )
    [ref] = targets.discover([str(write_ops(Path("ops.py").absolute(), text))])
    return OpSummary.of(ref, modules.load(ref))


def check(op, jobs, on_progress=lambda *_: None, **settings):
    """The result, the cases that were built, and the forks that built any."""
    Path("log").write_text("")
    settings.setdefault("examples", 24)
    bundles = Path(f"bundles{jobs}")
    run = CheckRun([op], CheckSettings(jobs=jobs, probes=False, bundles=bundles, **settings))
    run.run(on_progress, start=pool.Start.FORK)
    [part] = run.results[0].parts
    failures = [
        replace(failure, bundle=Path(failure.bundle or "").name) for failure in part.failures
    ]
    lines = [line.split(" ", 1) for line in Path("log").read_text().splitlines()]
    forks = {pid for pid, _ in lines} - {"0"}
    return replace(part, seconds=0, failures=failures), sorted(case for _, case in lines), forks


def same_at_one_and_two(op, **settings):
    alone, _, no_forks = check(op, 1, **settings)
    shared, _, forks = check(op, 2, **settings)
    assert (shared, no_forks, bool(forks)) == (alone, set(), True)
    return alone


def test_each_case_runs_once_and_the_result_is_the_same():
    op = write(params='"unpicklable": [lambda: 1, lambda: 2]')
    alone, cases, no_forks = check(op, 1, examples=None)
    shared, shared_cases, forks = check(op, 2, examples=None)
    assert (shared, shared_cases) == (alone, cases)
    assert (len(no_forks), len(forks)) == (0, 2)
    assert alone.cases >= budget.FEWEST_CASES and not (alone.failures or alone.unchecked)


def test_params_that_a_strategy_draws_reach_the_forks():
    op = write(params='"drawn": st.floats(1, 2).map(lambda value: lambda: value)')
    assert same_at_one_and_two(op).cases == 24


def test_a_failure_is_the_first_one_and_shrinks_the_same():
    result = same_at_one_and_two(write(result=f"x + 1 + ({BAD})"))
    assert (kinds(result), result.cases > 4) == (["mismatch"], True)


def test_known_faults_and_rejections_count_the_same():
    rules = (
        "known=[kg.known('off by one', kind='mismatch')], "
        "rejects=[kg.rejects(ValueError, lambda n: n == 0)]"
    )
    fault = "if n == 0: raise ValueError"
    result = same_at_one_and_two(write(fault, f"x + 1 + ({BAD})", options=rules))
    assert (len(result.known), result.failures) == (1, [])


def test_a_case_that_launches_nothing_fails_once_a_fork_has_seen_a_launch():
    op = write(result=f"add_one(x.contiguous()) if {BAD} else x + 1", grad=False)
    assert kinds(same_at_one_and_two(op)) == ["fallback"]


def test_a_crash_in_a_fork_is_the_same_finding():
    result = same_at_one_and_two(write(f"if {BAD}: os.kill(os.getpid(), signal.SIGSEGV)"))
    assert (kinds(result), bool(result.failures[0].bundle)) == (["crash"], True)


@pytest.mark.parametrize(
    ("fault", "said"), [("os._exit(1)", "crashed"), ("time.sleep(600)", "did not return")]
)
def test_a_kernel_that_does_not_survive_a_fork_passes_with_a_note(fault, said):
    result, _, _ = check(write(f"if in_fork(): {fault}"), 2, timeout=2)
    assert (result.cases, result.failures, result.unchecked) == (24, [], [])
    assert any(f"{said} in a forked process" in note for note in result.notes)


def test_a_fault_that_needs_earlier_calls_is_not_lost_when_its_case_passes_alone():
    result = same_at_one_and_two(write(result="x + 1 + late"))
    assert kinds(result) == ["mismatch"]


def test_a_cheap_search_forks_nothing(monkeypatch):
    monkeypatch.setattr(budget, "_WORK", 4.5)
    assert check(write(), 2)[2] == set()


def test_no_fork_outlives_an_interrupt():
    op, handles = write("if in_fork(): time.sleep(600)"), []

    def interrupt(*_):
        forks = {line.split()[0] for line in Path("log").read_text().splitlines()} - {"0"}
        if len(forks) == 2:
            handles.extend(os.pidfd_open(int(pid)) for pid in forks)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(op, 2, interrupt)
    for handle in handles:
        assert select.select([handle], [], [], 60)[0]
        os.close(handle)


def _borrow(job, emit):
    if job == "borrows":
        return cores.borrow()
    return None


def test_a_job_is_lent_a_core_only_once_no_other_job_needs_it():
    finished = list(pool.run_jobs(_borrow, ["borrows", "a", "b"], workers=2, start=pool.Start.FORK))
    assert finished == [("a", None), ("b", None), ("borrows", 1)]
