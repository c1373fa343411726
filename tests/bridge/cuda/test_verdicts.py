"""The ops of tests/inputs/cuda in a search: each broken one fails, and its twin passes."""

import pytest
from checking import kinds, load, search
from cuda_inputs import FOLDER, line_with, load_extension


@pytest.fixture(autouse=True)
def built(in_tmp):
    load_extension()


def searched(name, examples):
    op = load(f"{FOLDER / 'cuda_ops.py'}::{name}")
    return search(op, op.dtypes[0], examples=examples)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("dequantise", "mismatch", "by block"),
        ("softmax", "mismatch", "softmax_kernel"),
        ("add_bias", "out_of_bounds", "bias"),
        ("double_rows", "grid_limit", "the GPU refuses the launch of double_rows_kernel"),
        ("triple", "mismatch", "float64"),
        ("sum_rows", "mismatch", "bfloat16"),
    ],
)
def test_a_fault_is_found_at_its_line(name, kind, words):
    result = searched(f"{name}_broken", 200)
    assert kinds(result) == [kind]
    finding = result.failures[0].finding
    assert finding.source == line_with(f"FAULT {name}") and words in finding.message

    result = searched(f"{name}_fixed", 15)
    assert (kinds(result), result.unchecked, result.mode) == ([], [], "emulated")
    assert result.searched.outputs["result"].exact
