"""The one file that is carried from call to call."""

import json
import random
import zipfile

import pytest
from first_run import archive, summary
from first_run.archive import ArchiveError
from first_run.progress import Progress, resume
from first_run.records import Attempt, CallInfo, Outcome, Setting


def call(code="old", setting=Setting.CARD, started="noon"):
    return CallInfo(started, code, "", setting, {"card": "A card", "torch": "2.11"})


def progress_with(**outcomes):
    progress = Progress([call()])
    for piece, outcome in outcomes.items():
        progress.attempts.append(Attempt(piece, 0, outcome, 1.0, f"results/{piece}", ["a figure"]))
        progress.files[f"results/{piece}/result.json"] = b"{}"
    return progress


@pytest.fixture
def written(tmp_path):
    progress_with(a=Outcome.PASSED).write(tmp_path / "run.zip", "the summary")
    return tmp_path / "run.zip"


def rewrite(path, change):
    members = archive.read_archive(path)
    change(members)
    archive.write_archive(path, members)


def test_it_reads_back_what_was_written(written):
    assert Progress.read(written) == progress_with(a=Outcome.PASSED)
    assert zipfile.ZipFile(written).read("summary.md") == b"the summary"
    assert list(written.parent.iterdir()) == [written]


def test_no_damaged_byte_goes_unnoticed_or_gives_a_traceback(written):
    intact, expected = written.read_bytes(), Progress.read(written)
    refused = 0
    for at in range(0, len(intact), 3):
        flipped = intact[:at] + bytes([intact[at] ^ 0x55]) + intact[at + 1 :]
        for content in (flipped, intact[:at]):
            written.write_bytes(content)
            try:
                assert Progress.read(written) == expected
            except ArchiveError as error:
                assert str(written) in str(error)
                refused += 1
    assert refused > len(intact) / 3


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a/../../b", "a\\b"])
def test_a_path_that_leads_out_of_the_folder_is_refused(written, name):
    rewrite(written, lambda members: members.update({name: b""}))
    with pytest.raises(ArchiveError, match="has a member named"):
        Progress.read(written)


@pytest.mark.parametrize(
    "edit, reason",
    [
        ({"version": 2}, "not written by this version"),
        ({"calls": []}, "no valid progress.json"),
        ({"attempts": [3]}, "no valid progress.json"),
        ({"files": ["results/gone"]}, "results/gone is missing"),
    ],
)
def test_a_faulty_index_is_refused(written, edit, reason):
    def change(members):
        members["progress.json"] = json.dumps(json.loads(members["progress.json"]) | edit)

    rewrite(written, change)
    with pytest.raises(ArchiveError, match=reason):
        Progress.read(written)


def test_one_that_would_unpack_to_too_much_is_refused(written, monkeypatch):
    monkeypatch.setattr(archive, "MOST_UNPACKED_BYTES", 100)
    with pytest.raises(ArchiveError, match="would unpack"):
        Progress.read(written)


def test_a_write_that_fails_leaves_the_old_one(written, monkeypatch):
    def no_room(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", no_room)
    with pytest.raises(ArchiveError, match="No space"):
        Progress([call("new")]).write(written, "")
    assert Progress.read(written) == progress_with(a=Outcome.PASSED)
    assert list(written.parent.iterdir()) == [written]


@pytest.mark.parametrize("count", range(5))
def test_bundles_are_dropped_first_then_logs_then_results(tmp_path, monkeypatch, count):
    order = {"a/bundles/large": 20_100, "a/bundles/small": 20_000, "a/stdout.log": 20_200}
    order["a/result.json"] = 20_300
    progress, noise = Progress([call()]), random.Random(0)
    progress.files = {name: noise.randbytes(size) for name, size in sorted(order.items())}
    monkeypatch.setattr(archive, "MOST_BYTES", 20_000 * (4 - count) + 5_000)
    progress.write(tmp_path / "run.zip", "the summary")
    assert Progress.read(tmp_path / "run.zip").dropped == list(order)[:count]
    assert (tmp_path / "run.zip").stat().st_size <= archive.MOST_BYTES


def test_resuming_never_overwrites_other_results(written, tmp_path):
    later = Progress.read(written)
    later.calls.append(call(started="night"))
    later.write(tmp_path / "later.zip", "")
    assert resume(written, tmp_path / "new.zip") == Progress.read(written)
    assert (
        resume(written, tmp_path / "later.zip") == resume(tmp_path / "later.zip", written) == later
    )
    assert resume(None, tmp_path / "later.zip") == later

    progress_with(b=Outcome.FAILED).write(tmp_path / "other.zip", "")
    with pytest.raises(ArchiveError, match="choose another --out"):
        resume(written, tmp_path / "other.zip")
    with pytest.raises(ArchiveError, match="cannot read"):
        resume(tmp_path / "misspelt.zip", written)


def test_a_change_of_code_keeps_the_results_and_says_what_is_rerun():
    progress = progress_with(good=Outcome.PASSED, bad=Outcome.FAILED)
    assert not any(map(progress.is_left, ["good", "bad"]))
    progress.calls.append(call("new"))
    assert all(map(progress.is_left, ["good", "bad"]))
    text = summary.summary_of(progress, ["good", "bad", "untried"])
    assert text.count("Call 1: A card, code old.") == text.count("    a figure") == 2
    assert "run again in their turn: bad." in text
    assert "run again after all others: good." in text


def test_a_rehearsal_does_not_count_for_a_real_run():
    progress = progress_with(good=Outcome.PASSED)
    progress.calls = [call(setting=Setting.REHEARSAL), call()]
    assert progress.is_left("good") and not progress.passed_with_other_code("good")
    assert "Call 1: NO MEASUREMENT" in summary.summary_of(progress, ["good"])
