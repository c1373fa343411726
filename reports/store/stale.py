"""Find the unread files that could change a verdict, because no usable run supersedes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

from kernelgauge.reports.store.history import (
    EXACT,
    NIGHT,
    RETIREMENT,
    History,
    Lane,
    Night,
    lane_of_host,
)
from kernelgauge.reports.store.schema import MachineRecord
from kernelgauge.reports.store.series import hardware_of
from kernelgauge.reports.store.unread import Unread

# The time in a file's name is cut to the second.
_NAME_PRECISION = timedelta(seconds=1)


def unread_last_runs(history: History) -> Iterator[str]:
    """A sentence for each file that could not be read, and may hold the last run of anything."""
    lanes = {
        lane: nights for lane, nights in history.lanes().items() if history.in_service(nights[-1])
    }
    for unread in history.unread:
        if doubt := _doubt(unread, history, lanes):
            yield (
                f"{unread.problem}. {doubt}, so the verdict may be out of date. "
                "Make it readable, or remove it and measure again"
            )


def _doubt(unread: Unread, history: History, lanes: dict[Lane, list[Night]]) -> str:
    """Why the file cannot be passed over, or nothing if it can."""
    if unread.time is None:
        return "Nothing shows that it is older than the last usable run"
    age = history.nights[-1].end - unread.time
    if age < timedelta(0):
        return "It is newer than the last usable run"
    own = [
        lane
        for lane, nights in lanes.items()
        if unread.machine is None or _feeds(unread.machine, lane, nights[-1])
    ]
    if not own and age <= RETIREMENT:
        return "No later run is from its hardware"
    for lane in own:
        if not _is_superseded(unread, lane, lanes[lane]):
            where = f" on {lane.hardware}" if lane.hardware else ""
            return f"It may be the last run{where}, or a part of that run"
    return ""


def _feeds(machine: MachineRecord, lane: Lane, last: Night) -> bool:
    """Whether a run on this machine could have had figures of this lane."""
    if machine.runtime:  # pytest-benchmark's GPU is named only among the results
        machine = replace(machine, gpu=last.run.machine.gpu)
    if lane.family in EXACT:
        return lane.hardware == machine.gpu and not machine.runtime
    plain = Lane(lane.family, hardware_of(machine, lane.family))
    return lane in (plain, lane_of_host(plain, machine.host))


def _is_superseded(unread: Unread, lane: Lane, nights: Sequence[Night]) -> bool:
    assert unread.time is not None
    time = unread.time if unread.time.microsecond else unread.time + _NAME_PRECISION
    # The figures of an op that `--changed` skipped are those of the last night on which it ran.
    index, skipped = len(nights) - 1, nights[-1].unreached
    while skipped and index:
        index -= 1
        skipped &= nights[index].unreached
    night = nights[index]
    attempts = [file.run for file in night.files if unread.shard and file.run.shard == unread.shard]
    if attempts:
        return time <= attempts[-1].time
    if time > min(file.run.time for file in night.files):
        return False
    may_belong = night.end - time <= NIGHT and unread.commit in (None, night.run.commit)
    return not (may_belong and _is_partial(lane, nights[: index + 1]))


def _is_partial(lane: Lane, nights: Sequence[Night]) -> bool:
    """Whether the last night lacks a shard, or series that the night before it had."""
    night = nights[-1]
    before = nights[-2].figures.get(lane, {}) if len(nights) > 1 else {}
    return bool(night.absent_shards or before.keys() - night.figures.get(lane, {}).keys())
