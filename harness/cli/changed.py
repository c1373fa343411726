"""The option `--changed`, of `check`, `bench` and `run`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kernelgauge.cli.common import console
from kernelgauge.workers.git import Repository

if TYPE_CHECKING:
    from kernelgauge.workers.catalog import Catalog


@dataclass(frozen=True)
class Change:
    repository: Repository
    revision: str
    commit: str

    @classmethod
    def since(cls, revision: str | None, targets: Sequence[str] | None) -> Change | None:
        """The change since a revision. A bad one is refused here, before the slow imports."""
        if revision is None:
            return None
        repository = Repository.around(*(target.partition("::")[0] for target in targets or ()))
        return cls(repository, revision, repository.commit(revision, "--changed"))

    def mark_unreached(self, catalog: Catalog) -> Catalog:
        """The catalog, with a mark on each op that this change cannot reach."""
        from kernelgauge.tools.changed.selection import select

        selection = select(catalog.refs, self.repository, self.commit, catalog.device)
        reached = len(catalog.ops) - len(selection.unreached)
        console.print(
            f"The change since {self.revision} may reach {reached} of {len(catalog.ops)} ops."
        )
        for remark in selection.remarks:
            console.print(f"  {remark}")
        why = f"the change since {self.revision} cannot reach it"
        ops = [
            replace(op, unreached=why) if op.ref.label in selection.unreached else op
            for op in catalog.ops
        ]
        return replace(catalog, ops=ops)


def versions_changed(history: Path) -> tuple[str, ...]:
    """The versions that differ from a history's last run, whose figures skipped ops reuse."""
    from kernelgauge.bench.record import empty_run
    from kernelgauge.reports.store.errors import ReportError
    from kernelgauge.reports.store.runfile import read_run
    from kernelgauge.reports.verdicts.outcome import version_changes

    for file in sorted(history.glob("*.json"), reverse=True):  # their names begin with the time
        with contextlib.suppress(ReportError):
            return version_changes(read_run(file), empty_run(None))
    return ()
