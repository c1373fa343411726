import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from run_files import CARD, cli, cost, night_run, timing

from kernelgauge.cli.bench import parse_architectures
from kernelgauge.model.errors import UsageError
from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.waivers import read_committed

STEADY = np.array([1, 1.01, 0.99, 1.005, 0.995])
H100 = replace(CARD, gpu="NVIDIA H100 80GB HBM3")


def runs(*sides, times=None):
    return [
        record(
            night_run(
                night,
                machine=H100,
                costs=tuple(costs),
                timings=(timing("norm", *STEADY * times[night]),) if times else (),
            ),
            Path("history"),
        )
        for night, costs in enumerate(sides)
    ]


def policy(text):
    Path("pyproject.toml").write_text(f"[tool.kernelgauge.gate]\n{text}\n")


def on(target, metric, value):
    return [cost(metric, value, kernel="k", target=target)]


@pytest.mark.parametrize(
    ("text", "target", "metric", "code", "said"),
    [
        ("", "sm_90", "registers", 0, "advisory  norm: registers"),
        ("", "sm_90", "shared_memory", 0, "no longer fits"),
        ("", "", "bytes_requested", 0, "advisory"),
        ("", "sm_90", "spills", 1, "regressed"),
        ('cards = ["h100"]', "sm_80", "spills", 0, "leaves 1 series unjudged"),
        ('cards = ["H100", "a100"]', "sm_80", "spills", 1, "regressed"),
        ('metrics.registers = "10%"', "sm_90", "registers", 1, "regressed"),
        ('metrics.spills = "25%"', "sm_90", "spills", 0, "within the policy's 25%"),
        ('ops."n*".spills = "advisory"', "sm_90", "spills", 0, "the policy makes it advisory"),
        ('ops.other.spills = "off"', "sm_90", "spills", 1, "regressed"),
        ('metrics."*" = "off"\nops.norm.spills = "0%"', "sm_90", "spills", 1, "regressed"),
    ],
)
def test_the_policy_decides_what_gates(in_tmp, text, target, metric, code, said):
    policy(text)
    files = runs(on(target, metric, 100), on(target, metric, 120))
    for result in (cli("compare", *files), cli("report", "history")):
        assert (result.exit_code, said in result.output) == (code, True), result.output


@pytest.mark.parametrize(
    ("text", "options", "code"),
    [
        ("", [], 1),
        ('metrics.device_time = "30%"', [], 0),
        ('metrics."*_time" = "30%"', ["--threshold=9%"], 1),
    ],
)
def test_a_threshold_for_a_time(in_tmp, text, options, code):
    policy(text)
    assert cli("compare", *runs([], [], times=(1, 1.2)), *options).exit_code == code


@pytest.mark.parametrize(
    ("text", "target", "metric", "slower", "code"),
    [
        ("", "sm_90", "spills", 1, 0),
        ("", "", "bytes_read", 0.8, 0),
        ("", "sm_90", "spills", 1.3, 1),
        ("", "", "peak_allocation", 1, 1),
        ('cards = ["h100", "a100"]', "sm_90", "spills", 1, 0),
        ('cards = ["h100", "a100"]', "sm_80", "spills", 1, 1),
    ],
)
def test_a_device_time_outranks_what_only_predicts_it(in_tmp, text, target, metric, slower, code):
    policy(text)
    files = runs(on(target, metric, 1), on(target, metric, 2), times=(1, slower))
    assert cli("compare", *files).exit_code == code


def test_a_waiver_holds_for_its_series_and_its_level_only(in_tmp):
    def launches(forward, backward):
        return [cost("launches", forward), cost("launches", backward, phase="backward")]

    base, waived, worse, other = runs(*map(launches, (1, 3, 4, 3), (1, 1, 1, 3)))
    assert cli("compare", base, waived).exit_code == 1
    assert cli("compare", base, waived, "--waive=norm", "--reason=fixes aliasing").exit_code == 0
    result = cli("compare", base, waived)
    assert (result.exit_code, "fixes aliasing" in result.output) == (0, True)
    assert "beyond the 3 that a waiver allows" in cli("compare", base, worse).output
    for pair in ((base, worse), (waived, worse), (base, other)):
        assert cli("compare", *pair).exit_code == 1
    worse.unlink(), other.unlink()
    assert cli("report", "history").exit_code == 0


def test_a_waived_time_may_vary_by_its_threshold(in_tmp):
    base, waived, again, worse = runs(*[[]] * 4, times=(1, 1.3, 1.33, 1.5))
    cli("compare", base, waived, "--waive=norm", "--reason=more exact")
    codes = [
        cli("compare", *pair).exit_code for pair in ((base, again), (base, worse), (waived, worse))
    ]
    assert codes == [0, 1, 1]


def test_a_waiver_of_version_1_is_read():
    [waiver] = read_committed(Path(__file__).with_name("samples") / "waivers")
    assert (waiver.series, waiver.level) == ("norm · launches · forward", 3)


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ('cards = ["h101"]', [], "'h101' is not one of the cards"),
        ('metrics.spill = "off"', [], "did you mean spills?"),
        ("metrics.spills = 0.05", [], 'or a percentage such as "5%"'),
        ('card = ["h100"]', [], "unknown field `card`"),
        ("", ["--waive=norm"], "--reason must say why"),
        ("", ["--waive=nrom", "--reason=x"], "Ops with one: norm"),
    ],
)
def test_a_mistake_is_named(in_tmp, text, options, said):
    policy(text)
    with pytest.raises(UsageError, match=said):
        cli("compare", *runs(on("", "spills", 1), on("", "spills", 2)), *options)
    assert not Path("kernelgauge-waivers").exists()


def test_a_waiver_with_no_reason_is_refused(in_tmp):
    Path("kernelgauge-waivers").mkdir()
    document = {"format": "kernelgauge-waiver", "version": 1, "reason": " ", "levels": {}}
    Path("kernelgauge-waivers/a.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=r"a\.json: damaged"):
        cli("compare", *runs([], []))


def test_bench_compiles_for_the_policys_cards(in_tmp):
    policy('cards = ["h100", "l40s"]')
    assert (parse_architectures(None), parse_architectures(["sm_80"])) == (
        ("sm_90", "sm_89"),
        ("sm_80",),
    )
