"""The fixed twins of the planted faults raise no alarm at their workloads, mostly in slices."""

from pathlib import Path

import pytest
from checking import FAULTS, load, search

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]

FILES = sorted([*FAULTS.glob("*.py"), *(Path(__file__).parents[1] / "hardware/cases").glob("*.py")])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_fixed_twin_passes_at_its_workloads(file):
    op = load(f"{file}::fixed")
    options = {"examples": 2, "probes": False, "gpu": op.default_gpu, "memory_cap": 0.25}
    result = search(op, op.dtypes[0], **options)
    assert (result.failures, result.workloads_judged) == ([], len(op.workloads)), result
