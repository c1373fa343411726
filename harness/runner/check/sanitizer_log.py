"""Turn what `compute-sanitizer` prints into findings."""

import re
from collections.abc import Iterator
from typing import Final

from kernelgauge.model.findings import SANITIZER, Finding, Kind, SourceLine

_PREFIX: Final = "========="
# By the first line of a report, in order.
_KINDS: Final = (
    (r"Invalid \S+ .*of size.*misaligned|Misaligned", Kind.MISALIGNED),
    (r"Invalid \S+ .*of size|Out-of-range|Illegal address", Kind.OUT_OF_BOUNDS),
    (r"(Error: )?Race reported|Barrier error", Kind.RACE),
    (r"Uninitialized", Kind.UNINITIALIZED),
    (r"(Device-side )?assert", Kind.DEVICE_ASSERT),
)
_PLACE: Final = re.compile(r" in (\S+?\.\w+):(\d+)")
_LONGEST_LINE: Final = 200  # a C++ kernel's name can fill a page


def _reports(log: str) -> Iterator[list[str]]:
    """Each begins with a line that is not indented. The host's backtrace is left out."""
    report: list[str] = []
    for line in (one.removeprefix(_PREFIX) for one in log.splitlines() if one.startswith(_PREFIX)):
        if not line.startswith("  ") and report:
            yield report
            report = []
        if line.strip() and not re.search("Host Frame|host backtrace|^ +in /", line):
            report.append(line.strip())
    if report:
        yield report


def _shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]}...{line[-half:]}"


def findings_in(log: str, tool: str) -> list[Finding]:
    """One for each kind and line. Warnings are left out."""
    found: dict[tuple[Kind, SourceLine | None], Finding] = {}
    for report in _reports(log):
        text = " ".join(report)
        kind = next((kind for start, kind in _KINDS if re.match(start, text, re.I)), None)
        if kind is not None:
            source = SourceLine(at[1], int(at[2])) if (at := _PLACE.search(text)) else None
            message = f"{SANITIZER}'s {tool}: {' '.join(map(_shortened, report))}"
            finding = Finding(kind, message, source=source, needs_sanitizer=True)
            found.setdefault((kind, source), finding)
    return list(found.values())


def complaint_in(log: str) -> str | None:
    """The first report, for a run that failed with no finding."""
    firsts = (report[0] for report in _reports(log))
    return next((one for one in firsts if not re.search("^COMPUTE-SANITIZER|SUMMARY", one)), None)
