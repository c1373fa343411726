import json

import pytest
from run_files import cost, night_run

from kernelgauge.reports.render import pages, terminal
from kernelgauge.reports.store.runfile import record, write_run
from kernelgauge.reports.store.schema import LimitRecord
from kernelgauge.reports.verdicts.assess import assess_folder, compare_runs


def limit(kind, holds, stops=None):
    message = f"holds up to rows={holds} <{kind}>"
    return LimitRecord(
        op="norm", size="rows", kind=kind, holds_up_to=holds, stops_at=stops, message=message
    )


def run_with(night, *limits):
    return night_run(night, costs=(cost("launches", 1),), limits=limits)


def compare(folder, before, after):
    write_run(run_with(0, *before), folder / "base.json")
    write_run(run_with(1, *after), folder / "new.json")
    return compare_runs(folder / "base.json", folder / "new.json")


@pytest.mark.parametrize(
    ("before", "after", "has_shrunk"),
    [
        (limit("overflow", 99, 100), limit("overflow", 49, 50), True),
        (limit("memory", 900), limit("grid_limit", 950, 951), True),
        (limit("memory", 900), limit("refused", 64, 128), True),
        (limit("overflow", 49, 50), limit("overflow", 99, 100), False),
        (limit("overflow", 99, 100), limit("overflow", 64, 128), False),
        (limit("memory", 900), limit("memory", 800), False),
        (limit("unknown", 10), limit("overflow", 49, 50), False),
    ],
)
def test_compare_shows_a_limit_that_shrank(before, after, has_shrunk, tmp_path):
    outcome = compare(tmp_path, [before], [after])
    text = "\n".join(line for line, _ in terminal.lines(outcome))
    assert (f"a size limit shrank: {after.message}" in text) == has_shrunk
    assert (f"before: {before.message}" in text) == has_shrunk
    assert outcome.exit_code == 0


def test_every_page_has_the_limits_though_the_base_has_none(tmp_path):
    outcome = compare(tmp_path, [], [limit("overflow", 49, 50)])
    assert "holds up to rows=49 &lt;overflow&gt;" in pages.to_html(outcome)
    assert "norm: holds up to rows=49" in pages.to_markdown(outcome)
    assert json.loads(pages.to_json(outcome))["limits"][0]["shrunk_from"] is None


def test_a_history_says_when_a_limit_shrank(tmp_path):
    for night, holds in enumerate([99, 99, 49, 49]):
        record(run_with(night, limit("overflow", holds, holds + 1)), tmp_path)
    [limited] = assess_folder(tmp_path).limits
    assert (limited.shrunk_from.holds_up_to, limited.onset.by_commit) == (99, "c002")
