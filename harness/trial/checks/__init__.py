"""The checks of one call. Each file here is one: `check(record)` yields its findings.

A check only reports. Whether a finding is known or required is for `triage` to say.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable

from kernelgauge.model.findings import Finding, Kind
from kernelgauge.trial.records import CallRecord

CHECKS: tuple[Callable[[CallRecord], Iterable[Finding]], ...] = tuple(
    importlib.import_module(f"{__name__}.{file.name}").check
    for file in pkgutil.iter_modules(__path__)
)


def run_checks(record: CallRecord) -> list[Finding]:
    findings = (finding for check in CHECKS for finding in check(record))
    return sorted(findings, key=lambda finding: list(Kind).index(finding.kind))
