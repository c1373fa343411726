"""Work out what can still be known of a file in a history that could not be read as a run.

A file's modification time is never used, since a git checkout or a restored cache resets it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from kernelgauge.reports.store import pytest_benchmark
from kernelgauge.reports.store.schema import FORMAT, MachineRecord, Run

# The name that `record` gives, and the two parts of the names that pytest-benchmark gives.
_RECORDED = re.compile(r"(\d{8})T(\d{6})Z-[0-9a-f]{12}(?=\.json)")
_AUTOSAVED = re.compile(r"^\d{4,}_.*_(\d{8})_(\d{6})(?!\d)")
_COUNTER = re.compile(r"(\d{4,})_")
_OTHER_FORMAT = re.compile(r"kernelgauge-[a-z]+")  # such as an acceptance's or a report's
_PUNCTUATION = re.compile(r"\s*([{,:])\s*")
_RUN_KEYS = {field.name for field in fields(Run)}
_PYTEST_KEYS = {"machine_info", "commit_info", "benchmarks", "datetime"}
# A file that is not named as JSON is a run only if this many bytes at its start say so.
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Unread:
    """A file or folder that may hold a run. Each fact is None if it is not known."""

    path: Path
    problem: str  # a sentence that starts with the path
    time: datetime | None = None  # the run started no later than this
    id: str | None = None
    commit: str | None = None
    branch: str | None = None
    shard: str | None = None
    machine: MachineRecord | None = None

    def is_copy_of(self, path: Path, run: Run) -> bool:
        if name := _RECORDED.search(self.path.name):
            if name[0] in path.name:
                return True
        same_part = self.shard in (None, run.shard) and self.machine in (None, run.machine)
        return same_part and (self.id, self.time) == (run.id, run.time)


def examine(path: Path, problem: str) -> Unread | None:
    """What the name and the readable part of a file say of its run. None if it is plainly none."""
    is_json = path.suffix.lower() == ".json"
    is_recorded = bool(_RECORDED.search(path.name))
    named = Unread(path, problem, time=_time_in_name(path))
    try:
        if path.is_symlink() and not path.exists():  # its target may have been a folder of runs
            return named
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            data = stream.read(-1 if is_json else _HEAD_BYTES)
    except OSError:
        return named if is_json or is_recorded else None
    text = data.decode(json.detect_encoding(data), errors="replace")
    members = dict(_members(text))
    declared = members.get("format")
    if declared == FORMAT:
        return _with_run_facts(named, members)
    if _OTHER_FORMAT.fullmatch(str(declared)) and "id" not in members:
        return None
    if "machine_info" in members or "commit_info" in members:
        return _with_pytest_facts(named, members)
    if is_recorded or (is_json and _may_be_damaged_run(text, members)):
        return named
    return None


def date_by_counter(unread: Unread, times: Mapping[Path, datetime]) -> Unread:
    """A run that pytest-benchmark saved is older than the next in its folder, by their numbers.

    `times` has the usable runs. The numbers are believed only if those runs are in their order.
    """
    number = _counter(unread.path)
    if unread.time or number is None:
        return unread
    siblings = []
    for path, time in times.items():
        if path.parent == unread.path.parent and (counter := _counter(path)) is not None:
            siblings.append((counter, time))
    siblings.sort()
    later = [time for counter, time in siblings if counter > number]
    if not later or siblings != sorted(siblings, key=lambda sibling: sibling[1]):
        return unread
    return replace(unread, time=later[0] - datetime.resolution)


def _may_be_damaged_run(text: str, members: Mapping[str, Any]) -> bool:
    """Whether a JSON file that does not say what it is could have been a run."""
    if len(members.keys() & _RUN_KEYS) > len(_RUN_KEYS) / 2:
        return True
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return False
    names = members.keys() - {"version"}  # which any kind of file may have
    return not names or bool(names & (_RUN_KEYS | _PYTEST_KEYS))


def _members(text: str) -> Iterator[tuple[str, Any]]:
    """The members of a JSON object, up to the place where it is cut off or damaged."""
    decoder, position = json.JSONDecoder(), 0

    def read_after(mark: str) -> Any:
        nonlocal position
        found = _PUNCTUATION.match(text, position)
        if not found or found[1] != mark:
            raise ValueError(f"expected {mark}")
        value, position = decoder.raw_decode(text, found.end())
        return value

    with suppress(ValueError, RecursionError):
        name = read_after("{")
        while isinstance(name, str):
            yield name, read_after(":")
            name = read_after(",")


def _with_run_facts(named: Unread, members: Mapping[str, Any]) -> Unread:
    machine = _as(MachineRecord, members.get("machine"))
    return replace(
        named,
        time=_later(named.time, members.get("time")),
        id=_as(str, members.get("id")),
        commit=_as(str, members.get("commit")),
        branch=_as(str, members.get("branch")),
        shard=_as(str, members.get("shard")),
        # A newer format may name the hardware in fields that this reader ignores.
        machine=machine if machine and (machine.cpu or machine.gpu) else None,
    )


def _with_pytest_facts(named: Unread, members: Mapping[str, Any]) -> Unread:
    unread = replace(named, time=_later(named.time, members.get("datetime")))
    if isinstance(machine := members.get("machine_info"), dict):
        unread = replace(unread, machine=pytest_benchmark.machine_of(machine, gpu=""))
    if isinstance(commit := members.get("commit_info"), dict):
        unread = replace(
            unread,
            commit=pytest_benchmark.git_name(commit.get("id")),
            branch=pytest_benchmark.git_name(commit.get("branch")),
        )
    return unread


def _as(kind: type, value: object) -> Any:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError):
        return None


def _later(in_name: datetime | None, inside: object) -> datetime | None:
    """The later of a file's two times, since either could be the damaged one."""
    try:
        time = datetime.fromisoformat(str(inside))
        time = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        return in_name
    return max(time, in_name or time)


def _time_in_name(path: Path) -> datetime | None:
    if stamp := _RECORDED.search(path.name) or _AUTOSAVED.search(path.name):
        with suppress(ValueError):
            return datetime.strptime(stamp[1] + stamp[2], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
    return None


def _counter(path: Path) -> int | None:
    found = _COUNTER.match(path.name)
    return int(found[1]) if found else None
