import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checking import kinds, load, search
from locations import EXAMPLES


@pytest.mark.parametrize("name", ["dropout", "top_k", "module", "quantised_matmul", "not_triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_example_passes(name, dtype, in_tmp):
    assert search(load(EXAMPLES / f"{name}.py"), dtype, examples=15).status == "passed"


def test_the_quickstart_fails_as_the_readme_shows(in_tmp):
    [failure] = search(load(EXAMPLES / "quickstart.py")).failures
    readme = (EXAMPLES.parent / "README.md").read_text()
    assert failure.finding.message.replace(f"{EXAMPLES.parent}/", "") in " ".join(readme.split())
    assert failure.case in readme


def test_tf32_must_be_declared(in_tmp):
    undeclared = replace(load(EXAMPLES / "quantised_matmul.py"), tolerance={})
    assert kinds(search(undeclared)) == ["mismatch"]


def test_top_k_needs_its_select(in_tmp):
    assert kinds(search(replace(load(EXAMPLES / "top_k.py"), select=None))) == ["mismatch"]


def test_the_patched_model_goes_from_its_failure_to_the_fix(in_tmp):
    script = Path(shutil.copy(EXAMPLES / "real_runs/model.py", in_tmp))
    with pytest.raises(AssertionError, match=r"^1\.0: FusedNorm is wrong"):
        runpy.run_path(str(script), run_name="__main__")
    fixed = script.with_name("fixed.py")
    wrong, right = "1 / (tl.sqrt(mean_square) + eps)", "tl.rsqrt(mean_square + eps)"
    fixed.write_text(script.read_text().replace(wrong, right))
    runpy.run_path(str(fixed), run_name="__main__")
