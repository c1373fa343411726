import pytest
import torch

from kernelgauge.generate.make import Make
from kernelgauge.model.case import PLAIN
from kernelgauge.model.errors import DeclarationError


def maker(seed, specs=(PLAIN,), device="cpu"):
    return Make(torch.float32, torch.device(device), 1, (seed,), specs)


def test_indices_are_distinct_and_often_at_the_ends():
    drawn = [maker(seed).indices(5, 1000).tolist() for seed in range(100)]
    assert all(len(set(one)) == 5 and min(one) >= 0 and max(one) < 1000 for one in drawn)
    assert all(30 < sum(end in one for one in drawn) < 90 for end in (0, 999))
    assert sorted(maker(0).indices(7, 7).tolist()) == list(range(7))
    assert maker(0).indices(0, 0).shape == (0,)


def test_some_indices_are_padding():
    counts = {maker(seed).indices(6, 9, padding=-1).tolist().count(-1) for seed in range(60)}
    assert {0, 1, 6} <= counts


def test_a_dry_run_has_the_values_and_both_ends():
    indices = maker(0, None, "meta").indices(256, 1 << 30, dtype=torch.int32)
    assert (indices[0], indices[-1], indices.dtype) == (0, (1 << 30) - 1, torch.int32)


def test_a_block_table_gives_each_sequence_blocks_of_its_own():
    table = maker(1).block_table(torch.tensor([17, 0, 32]), 16, 5, width=3)
    assert (table >= 0).tolist() == [[True, True, False], [False] * 3, [True, True, False]]
    assert len(set(table[table >= 0].tolist()) & set(range(5))) == 4


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda make: make.indices(4, 3), "no 4 distinct values"),
        (lambda make: make.indices(1, 300, dtype=torch.int8), "cannot hold"),
        (lambda make: make.block_table([40], 16, 2), "need 3 blocks, of 2"),
        (lambda make: make.block_table([40], 16, 9, width=2), "needs 3 blocks, of 2"),
    ],
)
def test_what_cannot_be_made_is_refused(call, said):
    with pytest.raises(DeclarationError, match=said):
        call(maker(0))
