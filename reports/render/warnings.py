"""The checks' warnings, with those that differ only in their dtype merged."""

from collections.abc import Iterable
from dataclasses import dataclass

from kernelgauge.reports.render.words import first_line
from kernelgauge.reports.store.schema import FindingRecord
from kernelgauge.reports.verdicts.outcome import Checked


@dataclass(frozen=True)
class OpWarning:
    op: str
    finding: FindingRecord  # as it was in the first of the dtypes
    dtypes: tuple[str, ...]

    @property
    def brief(self) -> str:
        return f"{self.op}: {first_line(self.finding)}"


def warnings_of(checks: Iterable[Checked]) -> list[OpWarning]:
    found: dict[tuple[str, ...], OpWarning] = {}
    for checked in checks:
        op = checked.check.op
        for finding in checked.check.warnings:
            key = (op, finding.kind, finding.subject, finding.source or finding.message)
            earlier = found.get(key, OpWarning(op, finding, ()))
            dtypes = dict.fromkeys([*earlier.dtypes, finding.dtype or checked.check.dtype])
            found[key] = OpWarning(op, earlier.finding, tuple(filter(None, dtypes)))
    return list(found.values())
