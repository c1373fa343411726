"""The state of a run: its calls, attempts and files, and what of it fits into the archive."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Final

from first_run import archive
from first_run.archive import ArchiveError
from first_run.records import BUNDLES, LOGS, Attempt, CallInfo, Outcome, Setting

_FORMAT: Final = "kernelgauge-gpu-run"
_VERSION: Final = 1
_INDEX: Final = "progress.json"
_SUMMARY: Final = "summary.md"
_MOST_STOPS: Final = 2  # The second attempt has no limit but the call's.


@dataclass
class Progress:
    calls: list[CallInfo] = field(default_factory=list)  # The last is the present one.
    attempts: list[Attempt] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # the files for which there was no room
    _sizes: dict[str, int] = field(default_factory=dict, compare=False)

    def attempts_at(self, piece: str, *, same_code: bool) -> list[Attempt]:
        """Those in the present setting, with the present code or else with any other."""
        now, found = self.calls[-1], []
        for attempt in self.attempts:
            call = self.calls[attempt.call]
            if attempt.piece == piece and call.setting is now.setting:
                if (call.code == now.code) == same_code:
                    found.append(attempt)
        return found

    def outcomes(self, piece: str, *, same_code: bool = True) -> list[Outcome]:
        return [attempt.outcome for attempt in self.attempts_at(piece, same_code=same_code)]

    def is_left(self, piece: str) -> bool:
        outcomes = self.outcomes(piece)
        if outcomes and outcomes[-1].is_final:
            return False
        return outcomes.count(Outcome.STOPPED) < _MOST_STOPS

    def passed_with_other_code(self, piece: str) -> bool:
        return self.outcomes(piece, same_code=False)[-1:] == [Outcome.PASSED]

    def continues(self, earlier: "Progress") -> bool:
        calls, attempts = earlier.calls, earlier.attempts
        return self.calls[: len(calls)] == calls and self.attempts[: len(attempts)] == attempts

    @classmethod
    def read(cls, path: Path) -> "Progress":
        files = archive.read_archive(path)
        try:
            index = json.loads(files.pop(_INDEX))
            if (index["format"], index["version"]) != (_FORMAT, _VERSION):
                raise ArchiveError(f"{path} was not written by this version of gpu_run.py")
            progress = cls(files=files, dropped=list(map(str, index["dropped"])))
            for call in index["calls"]:
                known = {"setting": Setting(call["setting"]), "machine": dict(call["machine"])}
                progress.calls.append(CallInfo(**call | known))
            for attempt in index["attempts"]:
                if attempt["call"] not in range(len(progress.calls)):
                    raise ValueError("an attempt belongs to no call")
                known = {"outcome": Outcome(attempt["outcome"]), "call": int(attempt["call"])}
                known |= {"seconds": float(attempt["seconds"])}
                known |= {"lines": list(map(str, attempt["lines"]))}
                progress.attempts.append(Attempt(**attempt | known))
            if missing := sorted(set(index["files"]) - set(files)):
                raise ArchiveError(f"{path} is damaged: {missing[0]} is missing")
        except (KeyError, TypeError, ValueError):
            raise ArchiveError(f"{path} is damaged: it has no valid {_INDEX}") from None
        files.pop(_SUMMARY, None)
        return progress

    def write(self, path: Path, summary: str) -> None:
        """Files are dropped for good, in a fixed order, until the archive is small enough."""
        expendable = self._most_expendable_last()
        while True:
            own = {_SUMMARY: summary.encode(), _INDEX: self._index()}
            if not expendable or self._fits(own):
                return archive.write_archive(path, own | self.files)
            name = expendable.pop()
            del self.files[name]
            self.dropped.append(name)

    def _index(self) -> bytes:
        index = {
            "format": _FORMAT,
            "version": _VERSION,
            "calls": [asdict(call) for call in self.calls],
            "attempts": [asdict(attempt) for attempt in self.attempts],
            "files": list(self.files),
            "dropped": self.dropped,
        }
        return json.dumps(index, indent=1).encode()

    def _size(self, name: str) -> int:
        if name not in self._sizes:
            self._sizes[name] = archive.packed_size(name, self.files[name])
        return self._sizes[name]

    def _fits(self, own: dict[str, bytes]) -> bool:
        packed = sum(map(self._size, self.files))
        packed += sum(archive.packed_size(name, content) for name, content in own.items())
        unpacked = sum(map(len, (own | self.files).values()))
        return packed <= archive.MOST_BYTES and unpacked <= archive.MOST_UNPACKED_BYTES

    def _most_expendable_last(self) -> list[str]:
        """Bundles go first, then logs, then results. Within each kind the largest goes first."""

        def rank(name: str) -> tuple[bool, bool, int]:
            return f"/{BUNDLES}/" in name, name.endswith(LOGS), self._size(name)

        return sorted(self.files, key=rank)


def resume(source: Path | None, target: Path) -> Progress:
    """From `source`, or from `target` if that is further on. No earlier result is overwritten."""
    given = Progress.read(source) if source else Progress()
    if not target.exists():
        return given
    present = Progress.read(target)
    if present.continues(given):
        return present
    if given.continues(present):
        return given
    raise ArchiveError(f"{target} has results that {source} lacks: choose another --out")
