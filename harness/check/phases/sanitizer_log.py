"""Turn what `compute-sanitizer` prints into findings."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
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
# Newer versions print "at NAME+0x70 in FILE:LINE", and older ones "at 0x70 in FILE:LINE:NAME".
_KERNEL: Final = re.compile(r"\bat (\w+)[+:]0x|\bat 0x\w+ in (?:\S+:\d+:)?(\w+)(?=\s|$)")
# The file of `tl.sum` and its kin. Newer versions print no folders.
_TRITONS_LIBRARY: Final = re.compile(r"standard\.py|.*/triton/language/\w+\.py")
_NO_COMPLAINT: Final = re.compile(r"^COMPUTE-SANITIZER|SUMMARY|^Warning", re.I)
_UNTRACKED: Final = "Internal Sanitizer Error"
_LONGEST_LINE: Final = 200  # a C++ kernel's name can fill a page


def _reports(log: str) -> Iterator[list[str]]:
    """Each begins with a line that is not indented. The host's backtrace is left out."""
    report: list[str] = []
    for printed in log.splitlines():
        if not printed.startswith(_PREFIX):
            continue
        line = printed.removeprefix(_PREFIX)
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


@dataclass(frozen=True)
class Reading:
    findings: list[Finding]  # one for each kind and line; warnings are left out
    blames_triton: bool  # a race or a barrier in code that Triton generated was left out too
    complaint: str | None  # the first report that is none of those
    untracked: str | None  # the tool's word that it could not watch some launch


def _is_tritons(text: str, triton_kernels: Collection[str]) -> bool:
    """Whether a report lies in a Triton kernel, or wholly in Triton's own reductions and scans."""
    if any(new in triton_kernels or old in triton_kernels for new, old in _KERNEL.findall(text)):
        return True
    files = [file for file, _ in _PLACE.findall(text)]
    return bool(files) and all(map(_TRITONS_LIBRARY.fullmatch, files))


def read_log(log: str, tool: str, triton_kernels: Collection[str] = ()) -> Reading:
    found: dict[tuple[Kind, SourceLine | None], Finding] = {}
    blames_triton, others = False, []
    for report in _reports(log):
        text = " ".join(report)
        kind = next((kind for start, kind in _KINDS if re.match(start, text, re.I)), None)
        if kind is None:
            others.append(report[0])
        elif kind is Kind.RACE and _is_tritons(text, triton_kernels):
            blames_triton = True
        else:
            source = SourceLine(at[1], int(at[2])) if (at := _PLACE.search(text)) else None
            message = f"{SANITIZER}'s {tool}: {' '.join(map(_shortened, report))}"
            finding = Finding(kind, message, source=source, sanitizer_tool=tool)
            found.setdefault((kind, source), finding)
    return Reading(
        list(found.values()),
        blames_triton,
        next((line for line in others if not _NO_COMPLAINT.search(line)), None),
        next((line for line in others if line.startswith(_UNTRACKED)), None),
    )
