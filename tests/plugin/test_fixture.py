import json

from kernelgauge.reports.store.runfile import read_run

TESTS = """
import time
import pytest, torch
import kernelgauge as kg

@pytest.mark.benchmark(group="mine")
def test_setup_is_not_timed(kg_benchmark):
    kg_benchmark.setup = lambda: time.sleep(0.01)
    assert kg_benchmark(torch.add, torch.ones(4), other=2).tolist() == [3] * 4

def test_each_run_starts_from_the_same_values(kg_benchmark):
    seen = set()
    x = torch.zeros(4)
    assert kg_benchmark(lambda x: seen.add(float(x[0])) or x.add_(1), x).tolist() == [1] * 4
    assert seen == {0}

def test_cached(kg_benchmark):
    kept = torch.ones(4)
    kg_benchmark(lambda: kept)

def test_emulated(kg_benchmark):
    with kg.emulate():
        assert kg_benchmark(torch.ones, 1, device="cuda") == 1
"""


def test_a_callable_is_timed_by_benchs_rules_and_reaches_the_json(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it turns benchmarks off
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_inprocess("--benchmark-only", "--benchmark-json=out.json")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*in doubt: the output is cached*", "*not timed: it runs in*"])
    first, *others = json.loads((pytester.path / "out.json").read_text())["benchmarks"]
    assert (first["group"], first["extra_info"]["kernelgauge"]["clock"]) == ("mine", "wall")
    assert len(others) == 2 and first["stats"]["rounds"] >= 10
    assert 0 < first["stats"]["min"] < 0.01  # the setup alone takes that long
    assert {one.clock for one in read_run(pytester.path / "out.json").timings} == {"wall"}

    pytester.runpytest_inprocess("--benchmark-disable").assert_outcomes(passed=4)
