"""The fixed twins of the planted faults raise no alarm at their workloads, mostly in slices."""

import shutil

import pytest
from checking import load, search
from locations import FAULTS, INPUTS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]

FILES = sorted([*FAULTS.glob("*.py"), *INPUTS.glob("hardware/*.py")])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.long
def test_the_fixed_twin_passes_at_its_workloads(file, in_tmp):
    # The op has a module of its own, since its dry run leaves tensors with no data in its caches.
    op = load(f"{shutil.copy(file, in_tmp / f'own_{file.name}')}::fixed")
    options = {"examples": 2, "probes": False, "gpu": op.default_gpu, "memory_cap": 0.25}
    result = search(op, op.dtypes[0], **options)
    assert (result.failures, result.workloads.judged) == ([], len(op.workloads)), result
