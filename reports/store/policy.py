"""What a team lets the gate judge: `[tool.kernelgauge.gate]` in pyproject.toml, and its waivers."""

import difflib
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Final

import msgspec

from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import GPUS, TARGETS
from kernelgauge.model.project import project_file, project_table
from kernelgauge.reports.store.errors import ReportError
from kernelgauge.reports.store.metrics import METRICS
from kernelgauge.reports.store.series import TIME_METRICS, Series
from kernelgauge.reports.store.waivers import FOLDER, Waiver, read_committed

ADVISORY: Final = "advisory"
OFF: Final = "off"

Rule = float | str  # a threshold, as a fraction; ADVISORY; or OFF


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    cards: list[str] = []
    metrics: dict[str, Any] = {}
    ops: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Policy:
    folder: Path = Path(FOLDER)  # where the waivers are kept
    targets: tuple[str, ...] = ()  # the architectures of the team's cards; none means all
    rules: tuple[tuple[str, str, Rule], ...] = ()  # op, metric, rule. The last that matches counts
    waivers: tuple[Waiver, ...] = ()

    def rule_for(self, series: Series) -> Rule | None:
        if self.targets and series.target in TARGETS and series.target not in self.targets:
            return OFF
        found = (
            rule
            for op, metric, rule in reversed(self.rules)
            if names_op(op, series.op) and fnmatchcase(series.metric, metric)
        )
        return next(found, None)

    def is_other_card(self, target: str, hardware: str) -> bool:
        """Whether the team owns a card of that architecture, and `hardware` is not one."""
        words = hardware.lower().replace(" ", "")
        return target in self.targets and any(
            name in words and gpu.arch != target for name, gpu in GPUS.items()
        )


def names_op(pattern: str, op: str) -> bool:
    """Whether a glob pattern matches the op. Brackets are literal, as pytest's names have them."""
    pattern = pattern.replace("[", "[[]")
    return fnmatchcase(op, pattern) or fnmatchcase(op.rpartition("::")[2], pattern)


def read_policy(start: Path) -> Policy:
    """Read the policy from the nearest pyproject.toml at or above `start`."""
    file = project_file(start)
    try:
        table = msgspec.convert(project_table(file).get("gate", {}), _Table)
        by_op = [("*", table.metrics), *table.ops.items()]
        rules = [(op, *_rule(*item)) for op, metrics in by_op for item in metrics.items()]
        targets = tuple(dict.fromkeys(map(_target, table.cards)))
    except UsageError as error:
        raise ReportError(str(error)) from None
    except (msgspec.ValidationError, ReportError) as error:
        raise ReportError(f"{file}: [tool.kernelgauge.gate]: {error}") from None
    folder = (file.parent if file else start) / FOLDER
    return Policy(folder, targets, tuple(rules), tuple(read_committed(folder)))


def _target(card: str) -> str:
    if card.lower() not in (*GPUS, *TARGETS):
        raise ReportError(f"{card!r} is not one of the cards: {', '.join([*GPUS, *TARGETS])}")
    return GPUS[card.lower()].arch if card.lower() in GPUS else card.lower()


def _rule(written: str, value: Any) -> tuple[str, Rule]:
    metric, names = written.replace("-", "_"), [*METRICS, *TIME_METRICS.values()]
    if not any(fnmatchcase(name, metric) for name in names):
        close = difflib.get_close_matches(metric, names, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(names)}"
        raise ReportError(f"{written} is not a metric; {hint}")
    if value in (ADVISORY, OFF):
        return metric, value
    if isinstance(value, str) and (percent := re.fullmatch(r"(\d+(?:\.\d+)?) ?%", value)):
        return metric, float(percent[1]) / 100
    raise ReportError(
        f'{written} must be "{ADVISORY}", "{OFF}" or a percentage such as "5%", not {value!r}'
    )
