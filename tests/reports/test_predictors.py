"""Which worse costs gate: cliffs do, and tuning, trades and the errors of estimates do not."""

import pytest
from run_files import cli, cost, write_nights

from kernelgauge.reports.verdicts.assess import assess_folder

LOWER = ("fill", "pipeline", "access_width", "tensor_cores")
ON_A_CARD = (*LOWER, "instructions", "spills")
USUAL = {
    "launches": 1,
    "bytes_read": 1000,
    "bytes_written": 1000,
    "bytes_requested": 2000,
    "peak_allocation": 1000,
    "flops": 1000,
    "dot_flops": 0,
    "compiles": 2,
    "compile_growth": 0,
    "fill": 1,
    "pipeline": 4,
    "access_width": 128,
    "tensor_cores": 2,
    "instructions": 1000,
    "spills": 0,
}


def call(tiling="a", harmless=0, error=None, **changes):
    costs = []
    for metric, value in (USUAL | changes).items():
        fields = {"worse": "lower" if metric in LOWER else "higher"}
        if metric in ON_A_CARD:
            fields["target"] = "sm_90"
        if metric == "dot_flops":
            fields["worse"] = "neither"
        if metric == "instructions":
            fields |= {"tiling": tiling, "harmless": harmless, "estimate": True, "slack": 50}
        if metric in ("bytes_read", "bytes_written"):
            fields |= {"least": 1000, "estimate": error is not None, "error": error or 0}
        costs.append(cost(metric, value, **fields))
    return costs


def gating(folder, *nights):
    outcome = assess_folder(write_nights(folder, "costs", nights))
    return sorted(row.series.metric for row in outcome.regressions)


@pytest.mark.parametrize(
    ("changes", "gates", "gates_in_reverse"),
    [
        ({"fill": 0.09}, "fill", ""),
        ({"fill": 0.6}, "", ""),
        ({"pipeline": 1}, "pipeline", ""),
        ({"pipeline": 2}, "", ""),
        ({"bytes_requested": 4000}, "bytes_requested", ""),
        ({"bytes_requested": 3900}, "", ""),
        ({"instructions": 1200}, "instructions", ""),
        ({"instructions": 1080}, "", ""),
        ({"instructions": 3000, "tiling": "b"}, "", ""),
        ({"instructions": 3000, "harmless": 4000}, "", ""),
        ({"compiles": 4}, "", ""),
        ({"compiles": 7, "compile_growth": 1}, "compile_growth compiles", ""),
        ({"bytes_read": 1050}, "bytes_read", ""),
        ({"bytes_read": 1050, "error": 0}, "", ""),
        ({"bytes_read": 1300, "error": 400}, "", ""),
        ({"bytes_read": 2000, "error": 400}, "bytes_read", ""),
        ({"bytes_read": 1200, "bytes_written": 800}, "", ""),
        # exp2 in place of exp; more arithmetic; more masked lanes; a larger matrix product.
        ({"flops": 1170, "instructions": 840}, "", "instructions"),
        ({"flops": 1500, "instructions": 1400, "harmless": 4000}, "flops", ""),
        ({"flops": 1330, "instructions": 1300, "tiling": "b"}, "", ""),
        ({"flops": 2000, "dot_flops": 1000}, "flops", ""),
        # A split of K fills the card, for a launch, a pass and a workspace.
        ({"fill": 0.1, "launches": 0, "bytes_written": 400, "peak_allocation": 700}, "fill", ""),
        # No lesser gain pays for a cliff.
        ({"pipeline": 1, "instructions": 400, "bytes_requested": 900}, "pipeline", ""),
        ({"launches": 2, "bytes_read": 2000, "access_width": 512}, "bytes_read", ""),
        ({"spills": 64, "bytes_requested": 500}, "spills", ""),
        # A gain pays only for a loss of about its size, and for no large allocation.
        ({"access_width": 64, "bytes_requested": 1200}, "", ""),
        ({"access_width": 64, "bytes_requested": 1800}, "access_width", ""),
        ({"peak_allocation": 4000, "bytes_requested": 200}, "peak_allocation", "bytes_requested"),
    ],
)
def test_what_gates(tmp_path, changes, gates, gates_in_reverse):
    assert gating(tmp_path / "forth", call(), call(**changes)) == gates.split()
    assert gating(tmp_path / "back", call(**changes), call()) == gates_in_reverse.split()


def test_a_figure_of_the_whole_call_is_traded_only_if_every_card_gains(tmp_path):
    def night(launches, fill):
        cards = {"sm_80": fill, "sm_90": 1 if launches > 1 else 0.1}
        fills = [cost("fill", value, target=card, worse="lower") for card, value in cards.items()]
        return [cost("launches", launches), *fills]

    assert gating(tmp_path / "both", night(1, 0.1), night(2, 1)) == []
    assert gating(tmp_path / "one", night(1, 1), night(2, 1)) == ["launches"]


def test_a_trade_never_ages_into_a_regression_and_pays_for_no_later_loss(tmp_path):
    before, traded = call(fill=0.1), call(launches=2)
    assert gating(tmp_path / "old", before, *[traded] * 40) == []
    nights = [before, traded, traded, call(launches=3)]
    [row] = assess_folder(write_nights(tmp_path / "later", "costs", nights)).regressions
    assert (row.before, row.after, row.onset.by_commit) == (2, 3, "c003")


def test_an_earlier_gain_pays_for_no_later_loss(tmp_path):
    assert gating(tmp_path, call(fill=0.1), call(), call(launches=2)) == ["launches"]


def test_steps_of_tuning_add_up_to_a_cliff_on_the_night_that_they_reach_it(tmp_path):
    nights = [call(bytes_requested=value) for value in (2000, 3000, 3000, 4500, 4500)]
    [row] = assess_folder(write_nights(tmp_path, "costs", nights)).regressions
    assert (row.before, row.onset.by_commit) == (2000, "c003")


def test_a_threshold_in_the_policy_overrules_a_trade(in_tmp):
    write_nights(in_tmp / "history", "costs", [call(fill=0.1), call(launches=2)])
    assert "a trade for fill of the card 10% → 100%" in cli("report", "history").output
    (in_tmp / "pyproject.toml").write_text('[tool.kernelgauge.gate.metrics]\nlaunches = "0%"')
    assert cli("report", "history").exit_code == 1
