"""What the scripts of the pieces decide, with no card."""

import inspect
import math
import runpy
import time
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from first_run import machine, staged_bench, turns, variants
from first_run.plan import OPS

from kernelgauge.bench import confirm
from kernelgauge.bench.subjects import is_compared
from kernelgauge.model.options import holds


def script(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / f"{name}.py"))


def test_agreement_counts_bits_ulps_and_allowances():
    agreement = script("card_values")["agreement"]
    emulated = torch.tensor([1.0, 0.0, math.nan, math.inf, 1.0], dtype=torch.bfloat16)
    on_card = torch.tensor([1.0, -0.0, math.nan, math.inf, 1 + 3 / 128], dtype=torch.bfloat16)
    allowed = torch.tensor([0, 0, 0, 0, 6 / 128], dtype=torch.float64)
    found = agreement(on_card, emulated, allowed)
    assert (found.elements, found.equal, found.ulps, found.allowances) == (5, 3, 3, 0.5)
    on_card[2] = 1
    assert agreement(on_card, emulated, allowed).ulps == math.inf
    assert agreement(torch.tensor([5, 9]), torch.tensor([5, 7]), torch.ones(2)).ulps == 2


@pytest.mark.parametrize(
    "statuses, words, code",
    [
        ("fails fails passes passes", "shows", 0),
        ("fails passes passes passes", "hides", 0),
        ("fails unchecked passes passes", "could not be tested", 0),
        ("passes fails passes passes", "misses", 1),
        ("fails fails passes fails", "the card fails the fixed", 1),
        ("fails fails passes unchecked", "could not be checked", 3),
    ],
)
def test_the_conclusion_on_a_pair_of_twins(statuses, words, code):
    twins = script("card_twins")
    keys = [(twin, engine) for twin in ("broken", "fixed") for engine in ("emulator", "card")]
    seen = dict(zip(keys, map(twins["Sighting"], statuses.split()), strict=True))
    sentence, given = twins["conclusion"](seen)
    assert words in sentence and given == code


def test_only_a_long_kernel_can_miss_do_bench():
    verdict_of = script("bench_do_bench")["verdict_of"]
    assert [verdict_of(ours, 1e-3, 1e-5) for ours in (1.02e-3, 0.96e-3)] == ["ok", "MISS"]
    assert "MISS" not in (verdict_of(2e-5, 1e-5, 1e-6), verdict_of(2e-4, 1e-3, 1e-3))


def test_a_baseline_gives_up_near_the_deadline_but_never_in_its_turn(tmp_path, monkeypatch):
    baseline = turns.giving_up(lambda seconds: time.sleep(seconds) or "ran")
    monkeypatch.setenv(turns.READY_FILE, str(tmp_path / "ready"))
    monkeypatch.setenv(turns.DEADLINE, str(time.monotonic() + turns._MARGIN_S + 0.1))
    for seconds in (600, 0):
        with pytest.raises(TimeoutError):
            baseline(seconds=seconds)
    (tmp_path / "ready").touch()
    assert baseline(seconds=0) == "ran"


@pytest.mark.parametrize("name", OPS)
def test_the_forms_of_each_op_keep_its_declaration(name):
    whole, first = (variants.variant(name, form, False) for form in ("whole", "first_workload"))
    assert first.workloads == whole.workloads[:1] and first.kernel is whole.kernel
    for baseline in whole.baselines:
        assert is_compared(first, baseline) == is_compared(whole, baseline)
    tiny = variants.variant(name, "whole", True)
    assert holds(tiny.where, tiny.workloads[0].params)


def test_bench_still_says_when_it_judges_again():
    assert f'"{staged_bench.JUDGES_AGAIN}' in inspect.getsource(confirm.confirm)


# A search for the module itself would switch off the distutils that setuptools brings.
@pytest.mark.skipif(not any(metadata.distributions(name="pip")), reason="needs pip")
def test_a_missing_dependency_is_named_or_else_taken_from_its_wheel(tmp_path):
    requirements, site = ["pytest>=8", "made_up>=1"], tmp_path / "site"
    with pytest.raises(machine.MachineError, match="this machine lacks made_up, and"):
        machine._install_wheels(requirements, tmp_path, site)
    with zipfile.ZipFile(tmp_path / "made_up-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("made_up.py", "")
        about = "Metadata-Version: 2.1\nName: made_up\nVersion: 1\n"
        wheel.writestr("made_up-1.dist-info/METADATA", about)
        wheel.writestr("made_up-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("made_up-1.dist-info/RECORD", "")
    machine._install_wheels(requirements, tmp_path, site)
    assert (site / "made_up.py").exists()
