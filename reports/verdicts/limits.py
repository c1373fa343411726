"""Size limits over time. One that shrank is advisory: within the op's headroom, `check` fails."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelgauge.reports.store.history import Night
from kernelgauge.reports.store.schema import LimitRecord, Run
from kernelgauge.reports.verdicts.outcome import RECENT, Limited, Onset


def has_shrunk(before: LimitRecord, after: LimitRecord) -> bool:
    """Whether a value that held has been seen to fail, or to be refused."""
    if after.stops_at is None or after.kind == "unknown":
        return False
    if before.kind == "memory" and after.is_faulty:
        return True
    return after.stops_at <= (before.holds_up_to or 0)


def judge_limits(nights: Sequence[Night], current: Sequence[Night]) -> Iterator[Limited]:
    """The limits of the `current` nights, each with the last of the recent ones that was wider."""
    tracks: dict[tuple[object, ...], list[tuple[Run, LimitRecord]]] = defaultdict(list)
    for file in (file for night in nights[-RECENT:] for file in night.files):
        for limit in file.run.limits:
            tracks[limit.key].append((file.run, limit))
    latest = {
        limit.key: limit for night in current for file in night.files for limit in file.run.limits
    }
    for key, limit in latest.items():
        track = tracks[key]
        wider = [at for at, (_, earlier) in enumerate(track[:-1]) if has_shrunk(earlier, limit)]
        if wider:
            (run, before), (next_run, _) = track[wider[-1] : wider[-1] + 2]
            yield Limited(limit, before, Onset.between(run, next_run))
        else:
            yield Limited(limit)
