import dataclasses
from collections import namedtuple

import pytest
import torch
from checking import declare
from hypothesis import strategies as st

import kernelgauge as kg
from kernelgauge.model.errors import DeclarationError
from kernelgauge.model.tree import leaves, map_leaves


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reference": None}, "give a `reference`"),
        ({"kernel": 3}, "`kernel` must be callable"),
        ({"params": {"n": 5}}, "param `n` must be"),
        ({"params": {"n": []}}, "param `n` must be"),
        ({"params": {"m": [1]}}, r"the builder must take \(make, m\)"),
        ({"dtypes": ["float17"]}, "not a dtype"),
        ({"dtypes": []}, "`dtypes` is empty"),
        ({"steps": 0}, "`steps` must be"),
        ({"workloads": [{"size": 3}]}, "`workloads` names `size`"),
        ({"cases": [{"n": 1, "dtype": "float64"}]}, "not one of `dtypes`"),
        ({"mutates": ["x"], "clobbers": ["x"]}, "in both"),
        ({"tolerance": 1e-3}, "`tolerance` must be"),
        ({"known": ["flaky"]}, "must be a list of kg.known"),
        ({"devices": ["tpu"]}, "`devices` may hold"),
    ],
)
def test_a_faulty_declaration_names_its_cause(options, cause):
    with pytest.raises(DeclarationError, match=f"op vector: .*{cause}"):
        declare(**{"kernel": abs, "reference": abs, **options})


@pytest.mark.parametrize(
    "call",
    [
        lambda: kg.size(5, 1),
        lambda: kg.size(-1, 1),
        lambda: kg.size(1, 7, multiple_of=8),
        lambda: kg.size(1, 1e3),
        lambda: kg.tol(scale=0),
        lambda: kg.tol(precision="fp4"),
        lambda: kg.known("why", kind="typo"),
        lambda: kg.rejects("ValueError", when=bool),
        lambda: kg.baseline("torch"),
        lambda: kg.baseline(abs, compare="no"),
    ],
)
def test_faulty_options_are_refused(call):
    with pytest.raises(DeclarationError):
        call()


def test_a_workload_takes_the_first_choice_of_what_it_leaves_out():
    params = {"n": kg.size(0, 9), "eps": [0.5, 0.1], "axis": st.integers(2, 5)}
    workloads = [{"n": 4096, "dtype": "bf16"}, {}]
    op = declare(abs, abs, lambda make, **_: {}, params=params, workloads=workloads)
    assert op.workloads[0].params == {"n": 4096, "eps": 0.5, "axis": 2}
    assert op.workloads[0].dtypes == (torch.bfloat16,)
    assert op.workloads[1].dtypes == (torch.float32, torch.float16, torch.bfloat16)


def test_trees_keep_their_types():
    Pair = namedtuple("Pair", "a b")
    Box = dataclasses.make_dataclass("Box", ["item"], frozen=True)
    tree = {"x": [1, Pair(2, Box(3))]}
    assert leaves(tree) == {"x[0]": 1, "x[1][0]": 2, "x[1][1].item": 3}
    assert map_leaves(lambda _, n: -n, tree) == {"x": [-1, Pair(-2, Box(-3))]}
    assert tree["x"][1].b.item == 3
