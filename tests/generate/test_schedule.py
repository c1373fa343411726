import itertools

import pytest
import torch
from checking import declare
from hypothesis import strategies as st

import kernelgauge as kg
from kernelgauge.generate.layouts import LAYOUTS
from kernelgauge.generate.schedule import Schedule
from kernelgauge.generate.sizes import edges
from kernelgauge.generate.values import VALUES
from kernelgauge.model.errors import DeclarationError

PARAMS = {"m": kg.size(0, 64), "n": kg.size(8, 4096, multiple_of=8), "mode": list("abcde")}


def cases(count, seed=0, learn=None, **options):
    op = declare(abs, abs, lambda make, **_: {}, **{"params": PARAMS, **options})
    schedule = Schedule(op, torch.float32, seed)
    schedule.learn(*(learn or ([], 0)))
    return list(itertools.islice(schedule, count))


@pytest.mark.parametrize("seed", range(3))
def test_a_search_covers_each_kind_of_case(seed):
    drawn = cases(150, seed, learn=([], 3))
    assert all(0 <= c.params["m"] <= 64 and c.params["n"] in range(8, 4097, 8) for c in drawn)
    assert {0, 1, 31, 33, 64} <= {c.params["m"] for c in drawn}
    assert {c.params["mode"] for c in drawn} == set("abcde")
    for tensor in range(3):
        specs = [case.specs[tensor % len(case.specs)] for case in drawn]
        assert {spec.values for spec in specs} == set(VALUES)
        assert {spec.layout for spec in specs} == set(LAYOUTS)
    assert {case.upstream[0].layout for case in drawn} == set(LAYOUTS)
    assert {case.frozen for case in drawn} == set(range(8))
    assert {case.config % 24 for case in drawn} == set(range(24))


def test_sizes_gather_around_the_blocks_that_were_seen():
    params = {"n": kg.size(1, 100_000)}
    near = {b * 1000 + side for b in (1, 2, 3) for side in (-1, 0, 1)}
    assert not near & {case.params["n"] for case in cases(60, params=params)}
    assert len(near & {c.params["n"] for c in cases(60, learn=([1000], 0), params=params)}) > 3


@pytest.mark.usefixtures("in_tmp")
def test_the_seed_decides_and_a_strategy_keeps_the_values_that_it_drew():
    params = {"n": kg.size(0, 10**6), "odd": st.integers(0, 10**6).map(lambda n: n | 1)}
    drawn = cases(100, params=params)
    assert cases(100, params=params) == drawn != cases(100, 1, params=params)
    odd = {case.params["odd"] for case in drawn}
    assert len(odd) > 50 and all(n % 2 for n in odd)


def test_where_holds_in_every_case():
    drawn = cases(80, where=lambda m, n, **_: m and n % m == 0)
    assert all(case.params["n"] % case.params["m"] == 0 for case in drawn)
    assert len({case.params["m"] for case in drawn}) > 4


def test_a_where_that_never_holds_is_a_faulty_declaration():
    with pytest.raises(DeclarationError, match="rejects every case"):
        cases(1, params={"n": [1, 2]}, where=lambda n: n > 2)


def test_sizes_aim_at_the_sm_count_of_every_gpu():
    assert {108, 132, 147, 148, 149} <= set(edges(kg.size(1, 200)))
