import codecs
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from run_files import night_run, timing, write_pytest_benchmark

from kernelgauge.reports import ReportError
from kernelgauge.reports.store import repeats
from kernelgauge.reports.store.runfile import read_run, record, write_run
from kernelgauge.reports.store.schema import Timing
from kernelgauge.reports.store.series import process_times

SAMPLE = Path(__file__).with_name("samples") / "run-v1.json"


def edited(tmp_path, **fields):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(json.loads(SAMPLE.read_bytes()) | fields))
    return path


def test_version_1_stays_readable():
    run = read_run(SAMPLE)
    assert run.timings[0].samples == ((0.0021, 0.0022), (0.002, 0.0023))
    assert run.costs[0].parts == {"_norm": 4096, "aten.clone": 4096}
    assert run.checks[0].findings[0].error_map == ((0.25, 40.0), (0.5, None))
    assert run.notes[0].level == "unchecked"


def test_round_trip(tmp_path):
    write_run(read_run(SAMPLE), tmp_path / "again.json")
    assert read_run(tmp_path / "again.json") == read_run(SAMPLE)


def test_unknown_fields_are_ignored(tmp_path):
    assert read_run(edited(tmp_path, weather="fine")) == read_run(SAMPLE)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_windows_text(tmp_path, mark):
    (tmp_path / "größe.json").write_bytes(mark + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert read_run(tmp_path / "größe.json") == read_run(SAMPLE)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2}, "newer kernelgauge"),
        ({"version": "one"}, "damaged"),
        ({"format": "other"}, "neither"),
        ({"time": "yesterday"}, "damaged"),
        ({"timings": [{"op": "a", "samples": "fast"}]}, r"timings\[0\].samples"),
    ],
)
def test_refusals_name_the_cause(tmp_path, fields, message):
    with pytest.raises(ReportError, match=f"edited.json: .*{message}"):
        read_run(edited(tmp_path, **fields))


@pytest.mark.parametrize("part", ["costs", "checks", "limits", "sources", "timings", "notes"])
def test_damage_is_noticed_among_records_that_were_seen_before(tmp_path, part):
    decoder = repeats.RepeatDecoder()
    read_run(SAMPLE, decoder)
    records = json.loads(SAMPLE.read_bytes()).get(part, [])
    with pytest.raises(ReportError, match=rf"damaged: .*{part}\[{len(records)}\]"):
        read_run(edited(tmp_path, **{part: [*records, {"op": 7}]}), decoder)


@pytest.mark.parametrize("byte", [b"\xff", b"\0"])
@pytest.mark.parametrize("text", [b"costs", b"parts", b"aten.clone"])
def test_a_bad_byte_in_a_name_is_noticed(tmp_path, text, byte):
    (tmp_path / "bad.json").write_bytes(SAMPLE.read_bytes().replace(text, text + byte))
    with pytest.raises(ReportError, match="not valid JSON"):
        read_run(tmp_path / "bad.json")


def test_a_record_is_decoded_once_while_there_is_room_for_its_text(tmp_path, monkeypatch):
    decoder, other = repeats.RepeatDecoder(), [{"op": "a", "metric": "launches", "value": 1}]
    first = read_run(SAMPLE, decoder)
    assert read_run(SAMPLE, decoder).costs[0] is first.costs[0]
    monkeypatch.setattr(repeats, "MOST_TEXTS", 1)
    assert read_run(edited(tmp_path, costs=other), decoder).costs[0].op == "a"
    again = read_run(SAMPLE, decoder)
    assert again == first
    assert again.costs[0] is not first.costs[0]


def test_a_process_is_as_fast_as_its_fastest_usable_sample():
    samples = ((3, 2), (0, 4), (np.nan, 5), (6, np.nan), (-1, np.inf), (np.nan,), ())
    assert process_times(Timing(op="a", samples=samples)) == [2, 4, 5, 6]


def test_numpy_values_are_written_as_numbers(tmp_path):
    run = night_run(0, timings=(Timing(op="a", samples=(np.array([1.0]),), tflops=np.float32(2)),))
    written = read_run(record(run, tmp_path)).timings[0]
    assert (written.samples, written.tflops) == (((1.0,),), 2.0)


def test_a_run_that_would_not_read_back_leaves_the_old_file(tmp_path):
    good = night_run(0)
    write_run(good, tmp_path / "run.json")
    with pytest.raises(ReportError, match="would not read back"):
        write_run(replace(good, timings=(timing("a", float("nan")),)), tmp_path / "run.json")
    assert read_run(tmp_path / "run.json") == good


def test_a_kill_in_mid_write_leaves_no_part_of_a_run(tmp_path):
    script = (
        "import os, sys; from kernelgauge.reports.store import runfile, schema;"
        "os.fsync = lambda _: os._exit(9); runfile.record(schema.Run(), sys.argv[1])"
    )
    kept = record(night_run(0), tmp_path)
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert list(tmp_path.glob("[!.]*")) == [kept]


def test_writers_in_the_same_second_do_not_meet(tmp_path):
    assert len({record(night_run(0), tmp_path) for _ in range(5)}) == 5


@pytest.mark.parametrize("raw", [False, True])
def test_pytest_benchmark(tmp_path, raw):
    run = read_run(write_pytest_benchmark(tmp_path / "a.json", 3, {"ok": 2.0, "zero": 0.0}, raw))
    assert (run.commit, run.time, run.machine.cpu) == ("c003", night_run(3).time, "Test CPU")
    assert [(t.op, np.median(t.samples[0])) for t in run.timings] == [("test_speed.py::ok", 2.0)]
    assert [note.op for note in run.notes] == ["test_speed.py::zero"]


def test_what_pytest_benchmark_really_writes(tmp_path):
    (tmp_path / "test_sum.py").write_text(
        "def test_sum(benchmark):\n    benchmark.pedantic(sum, (range(999),), rounds=9)\n"
    )
    options = ["-p", "pytest_benchmark.plugin", "--benchmark-autosave", "--benchmark-json=raw.json"]
    subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PATH": "/usr/bin:/bin"},
        check=True,
        capture_output=True,
    )
    raw, saved = read_run(tmp_path / "raw.json"), read_run(next(tmp_path.glob(".bench*/*/*.json")))
    assert len(raw.timings[0].samples[0]) == 9
    assert np.median(saved.timings[0].samples) == np.median(raw.timings[0].samples)
    assert saved.id == raw.id
