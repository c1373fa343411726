import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from run_files import cli, cost, write_nights

from kernelgauge.model.errors import UsageError
from kernelgauge.reports import history_frame, verdict_frame, write_csv
from kernelgauge.reports.render.items import items_of
from kernelgauge.reports.render.pages import to_html, to_json, to_markdown
from kernelgauge.reports.render.terminal import lines
from kernelgauge.reports.store.metrics import format_value
from kernelgauge.reports.verdicts.assess import assess_folder, compare_runs
from kernelgauge.reports.verdicts.speed import speeds_of

SAMPLES = Path(__file__).with_name("samples")


def test_the_page_leads_with_the_verdict_and_the_worst(eventful):
    body = to_html(eventful).partition("<body>")[2]
    order = ["1 op failing, 4 ops regressed", "kernelgauge repro", "extra copy", "slower", "faster"]
    order += ["twice (atomics)", "steady_", "Roofline of Test GPU", "in the emulator, not on a GPU"]
    places = [body.index(text) for text in order]
    assert places == sorted(places)


def test_one_cause_is_one_item_and_what_is_new_comes_first(tmp_path):
    def costs(op, copies):
        return [
            cost(metric, 1 + copies, op=op, dtype=dtype, parts={"k": 1, "aten.clone": copies})
            for metric in ("launches", "bytes_read", "bytes_written", "peak_allocation")
            for dtype in ("float16", "float32")
        ]

    nights = [costs("aged", 9 * (at > 1)) + costs("fresh", at // 5) for at in range(6)]
    outcome = assess_folder(write_nights(tmp_path, "costs", nights))
    items = items_of(outcome)
    assert [(item.op, item.tag, len(item.rows)) for item in items] == [
        ("fresh", "regressed, new", 8),
        ("aged", "regressed", 8),
    ]
    terminal = "\n".join(text for text, _ in lines(outcome))
    for text in (terminal, to_markdown(outcome), to_html(outcome).partition("<body>")[2]):
        assert text.index("fresh") < text.index("aged")
    assert terminal.count("extra copy") == 2

    pair = write_nights(tmp_path / "pair", "costs", [nights[2], nights[0]])
    new, base = sorted(pair.rglob("*.json"))  # the base was measured last
    assert [len(item.rows) for item in items_of(compare_runs(base, new))] == [8]


def test_speed_up_is_the_other_time_over_the_kernels(eventful):
    (speed,) = speeds_of(eventful.latest)
    assert speed.speedups == {"reference": pytest.approx(2.5, rel=0.05)}


def test_markup_stays_text_in_markdown(eventful):
    html = MarkdownIt("commonmark").enable("table").render(to_markdown(eventful))
    assert html.count("<td>") == 3 * 6
    assert html.partition("<table>")[2].count("&lt;/script&gt; `|` [a](b) @all") == 3
    assert "&lt;img" in html.partition("<details>")[0]
    assert "<img" not in html
    assert "<a " not in html


def test_markdown_fits_a_comment(tmp_path):
    nights = [[cost("launches", n, op=f"{i}{'测' * 900}") for i in range(300)] for n in (1, 2)]
    text = to_markdown(assess_folder(write_nights(tmp_path, "costs", nights)))
    assert len(text.encode()) < 65_536
    assert "300 ops regressed" in text


def test_json(eventful):
    document = json.loads(to_json(eventful))
    slower = next(row for row in document["series"] if row["op"] == "slower")
    assert (document["exit_code"], document["counts"]["regressed"]) == (1, 4)
    assert slower["change_low"] < slower["change"] < slower["change_high"]
    assert (slower["by_commit"], slower["version_changes"]) == ("c032", ["triton 3.7.0 → 3.8.0"])


def test_json_keeps_the_fields_of_version_1():
    sample = json.loads((SAMPLES / "report-v1.json").read_bytes())
    document = json.loads(to_json(assess_folder(SAMPLES / "run-v1.json")))
    assert document.keys() >= sample.keys()
    for part in ("series", "findings", "checks"):
        sample[part][0].pop("after", None)  # on a CPU's clock, that is the fastest sample now
        assert document[part][0].items() >= sample[part][0].items()


@pytest.mark.parametrize(
    ("value", "metric", "text"),
    [(1.234e-5, "wall_time", "12.3 µs"), (3 * 2**19, "spills", "1.5 MiB"), (0, "spills", "0 B")],
)
def test_units(value, metric, text):
    assert format_value(value, metric) == text


def test_frames(eventful_history):
    frame = history_frame(eventful_history)
    assert frame.groupby("kind").size().to_dict() == {"check": 80, "cost": 40, "time": 2600}
    assert frame.query("metric == 'bytes_read'").value.tolist() == [2**20] * 38 + [2**21] * 2
    assert verdict_frame(eventful_history).verdict.value_counts()["regressed"] == 4


def test_a_formula_stays_text_in_csv(eventful_history, hostile, tmp_path):
    write_csv(verdict_frame(eventful_history), tmp_path / "verdicts.csv")
    with (tmp_path / "verdicts.csv").open(encoding="utf-8", newline="") as stream:
        rows = {row["op"]: row for row in csv.DictReader(stream)}
    assert f"'{hostile}" in rows
    assert float(rows["faster"]["change"]) < 0


def test_the_commands(eventful_history, tmp_path):
    result = cli("report", eventful_history, "--out", tmp_path)
    assert (result.exit_code, "\x1b" in result.output) == (1, False)
    assert {path.name for path in tmp_path.iterdir()} == {"index.html", "report.md", "report.json"}
    files = sorted(eventful_history.iterdir())
    assert cli("compare", files[0], files[1], "--out", tmp_path).exit_code == 0
    assert "extra copy" in cli("compare", files[0], files[-1]).output
    assert "2,720 rows" in cli("export", eventful_history, "--out", tmp_path / "all.csv").output


def test_a_report_inside_its_history_is_not_read_back(tmp_path):
    write_nights(tmp_path, "costs", [[cost("launches", 1)]])
    for _ in range(2):
        assert "ignored" not in cli("report", tmp_path, "--out", tmp_path / "out").output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: No such file"),
        ([SAMPLES, "--threshold", "0.05"], "ambiguous: write 5% or 0.05%"),
        ([SAMPLES, "--threshold", "nan"], "must be a percentage"),
        ([SAMPLES, "--out", SAMPLES / "run-v1.json"], "cannot write"),
    ],
)
def test_wrong_usage(arguments, message):
    with pytest.raises(UsageError, match=message):
        cli("report", *arguments)


def test_an_ascii_log_still_gets_the_verdict():
    script = "from kernelgauge.cli import main; main()"
    command = [sys.executable, "-c", script, "compare", *[SAMPLES / "run-v1.json"] * 2]
    result = subprocess.run(command, env={"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert rb"gr\xf6\xdfe" in result.stdout


def test_needs_neither_torch_nor_triton():
    script = (
        "import sys; from kernelgauge import reports; import kernelgauge.reports.render;"
        "reports.verdict_frame(sys.argv[1]); sys.exit(bool({'torch', 'triton'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script, SAMPLES / "run-v1.json"]).returncode == 0
