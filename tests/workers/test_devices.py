import os

import pytest
import torch
from checking import cli, write_ops

from kernelgauge.workers.catalog import Catalog
from kernelgauge.workers.devices import seeing_cards


@pytest.mark.parametrize(
    ("preset", "seen"),
    [
        ({}, {"CUDA_VISIBLE_DEVICES": "1"}),
        ({"CUDA_VISIBLE_DEVICES": "4,6"}, {"CUDA_VISIBLE_DEVICES": "6"}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, {"HIP_VISIBLE_DEVICES": "3"}),
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, {"CUDA_VISIBLE_DEVICES": "1"}),
    ],
)
def test_the_fourth_worker_sees_the_second_of_two_cards(preset, seen):
    assert seeing_cards(preset, 3, 1, 2) == preset | seen


@pytest.mark.parametrize(
    ("count", "cards", "seen"), [(2, 3, "6,4"), (2, 1, "4"), (1, 0, "4,5,6"), (0, 3, "")]
)
def test_a_worker_may_see_two_cards_or_none(count, cards, seen):
    environment = seeing_cards({"CUDA_VISIBLE_DEVICES": "4,5,6"}, 2, count, cards)
    assert environment["CUDA_VISIBLE_DEVICES"] == seen


@pytest.mark.parametrize(
    ("cards", "most", "cores", "workers"),
    [(0, 0, 4, 4), (1, 19, 16, 16), (1, 5, 16, 5), (8, 99, 2, 8)],
)
def test_several_workers_share_a_card(cards, most, cores, workers):
    assert Catalog([], [], "", cards, None, most_workers=most).workers(cores) == workers


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_a_card_that_torch_cannot_use_is_named(in_tmp, monkeypatch):
    (in_tmp / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
    (in_tmp / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{in_tmp}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    write_ops(
        in_tmp / "ops.py",
        "kg.op(kernel=lambda x: -x, reference=lambda x: -x)(lambda make: {'x': make.tensor(9)})",
    )
    for options, is_said in (([], True), (["--device=cpu"], False)):
        code, output = cli("check", "ops.py", "--examples=2", "--dtype=float32", *options)
        assert (code, "a GPU that torch cannot use" in output) == (0, is_said), output
