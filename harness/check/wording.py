"""Results as plain lines of text, for the terminal, pytest and JUnit alike."""

import itertools
import math
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kernelgauge.check.results import OpResult
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.guarantees import CONSEQUENCES, SELDOM_HELD, Guarantee
from kernelgauge.model.limits import FAULTY, LimitKind, tightest
from kernelgauge.model.status import Failure, Status

_WHERE = {"emulated": "emulated", "hardware": "on the GPU", "native": "on the CPU"}
_MOST_LISTED = 8
_MOST_CONDITIONS = 4
_MOST_SPANS = 4


def shorten(text: str) -> str:
    """Paths below the working directory, from there."""
    here = str(Path.cwd())
    return text.replace(here + os.sep, "") if len(here) > 1 else text


def _labelled(label: str, text: str) -> list[str]:
    first, *rest = shorten(text).splitlines() or [""]
    return [f"{label:<10} {first}", *(f"{'':<10} {line}" for line in rest)]


def failure_lines(failure: Failure, also_in: Sequence[str] = ()) -> list[str]:
    finding = failure.finding
    lines = shorten(f"{finding.kind}: {finding.message}").splitlines()
    if failure.case or failure.circumstances:
        also = f" (fails in {' and '.join(also_in)} too)" if also_in else ""
        case = ", ".join(filter(None, [failure.case, failure.dtype]))
        lines += _labelled("  case", case + also)
    lines += _labelled("  with", "\n".join(failure.circumstances)) if failure.circumstances else []
    lines += _labelled("  found", failure.found) if failure.found else []
    lines += _labelled("  worst", "\n".join(failure.worst)) if failure.worst else []
    return lines + (_labelled("  repro", failure.repro) if failure.repro else [])


def line_ranges(lines: Sequence[SourceLine], most_spans: int | None = None) -> Iterator[str]:
    for file, group in itertools.groupby(lines, lambda line: line.file):
        spans = []
        for _, run in itertools.groupby(enumerate(group), lambda pair: pair[1].line - pair[0]):
            first, *rest = (line.line for _, line in run)
            spans.append(f"{first}-{rest[-1]}" if rest else str(first))
        yield f"{file}:{_in_brief(spans, most_spans or len(spans))}"


def headline(result: OpResult) -> str:
    """What follows the status and the op's name."""
    if result.status is Status.SKIPPED:
        return result.skipped
    if result.status in (Status.ERROR, Status.FAILED) or not result.cases:
        return shorten(result.file)
    dtypes = ", ".join(part.label for part in result.parts if part.cases)
    on_gpu = sum(part.cases for part in result.parts if part.mode == "hardware")
    count = on_gpu or result.cases
    text = f"{count} case{'s' * (count != 1)} {_WHERE[result.mode]}"
    if emulated := result.cases - count + result.emulated_cases:
        text += f" and {emulated} emulated"
    text += f" ({dtypes})"
    if workloads := sum(part.workloads for part in result.parts):
        text += f", {workloads} dry run{'s' * (workloads != 1)}"
    sliced = len(result.workloads_sliced)
    for count, how in ((result.workloads_judged - sliced, "in full"), (sliced, "in slices")):
        if count:
            text += f", {count} workload{'s' * (count != 1)} {how}"
    return f"{text}; largest error {result.margin:.0%} of the allowance"


def _sharpness_lines(result: OpResult) -> list[str]:
    """Outputs that were judged alike share a line, which has the bluntest of their dtypes."""
    groups: dict[tuple[float, bool], list[str]] = {}
    for name in sorted({name for part in result.parts for name in part.outputs}):
        found = [part.outputs[name] for part in result.parts if name in part.outputs]
        if sharpness := max(one.sharpness or 0 for one in found):
            judged = sum(one.judged for one in found) / sum(one.cases for one in found)
            share = f" (judged in {math.floor(100 * judged)}% of its cases)" * (judged < 1)
            power = 10.0 ** math.ceil(math.log10(sharpness))
            groups.setdefault((power, all(one.exact for one in found)), []).append(name + share)
    return [
        f"a relative error of {power:g}, {'in float64' if exact else 'as it is'}: "
        + ", ".join(names[:_MOST_LISTED])
        + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
        for (power, exact), names in sorted(groups.items())
    ]


def _listed(names: Iterable[str]) -> list[str]:
    return list(filter(None, [", ".join(names)]))


def _replayed(result: OpResult) -> list[str]:
    count = sum(part.replayed for part in result.parts)
    ran = f"{count} earlier failure{'s' * (count != 1)} first"
    if any(part.fails_again for part in result.parts):
        return [f"{ran}: this one is not mended"]
    return [f"{ran}, with no new finding there"] * bool(count)


def _lacks(result: OpResult) -> list[str]:
    """JSON has them all. Where inputs that are not finite have a warning, that says more."""
    lacking = [Guarantee(name) for name, holds in result.guarantees.items() if not holds]
    warned = {warning.finding.subject for warning in result.warnings}
    shown = (name for name in lacking if name in result.promised or name not in SELDOM_HELD)
    return [f"{name}: {CONSEQUENCES[name]}" for name in shown if name not in warned]


def _warning_text(warning: Failure) -> str:
    case = ", ".join(filter(None, [warning.case, warning.dtype, *warning.circumstances]))
    lines = [warning.finding.message, f"case: {case}"]
    return "\n".join([*lines, f"repro: {warning.repro}"] if warning.repro else lines)


def _in_brief(items: Sequence[str], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def _code_not_run(result: OpResult) -> list[str]:
    """A few lines, however long the kernel is. JSON has the rest."""
    branches = result.branches_never_compiled
    spans: dict[str, dict[str, list[str]]] = {}  # by condition and file
    for branch in branches:
        spans.setdefault(branch.condition, {}).setdefault(branch.file, []).append(str(branch))
    texts = []
    for condition, files in list(spans.items())[:_MOST_CONDITIONS]:
        places = [f"{file}:{_in_brief(own, _MOST_SPANS)}" for file, own in files.items()]
        texts.append(f"if {condition} at {_in_brief(places, 1)}")
    if others := list(spans)[_MOST_CONDITIONS:]:
        texts.append(f"if {_in_brief(others, _MOST_CONDITIONS)}")
    lines = [
        line
        for line in result.lines_never_reached
        if not any(
            each.file == line.file and each.first <= line.line <= each.last for each in branches
        )
    ]
    if ranges := list(line_ranges(lines, _MOST_LISTED)):
        texts.append(f"lines {_in_brief(ranges, 2)}")
    return texts


def _cuts(result: OpResult) -> list[str]:
    """The sizes of workloads that were judged only in part, since the memory cap allows no more."""
    cuts = (cut for workload in result.workloads_sliced for cut in workload.cuts)
    return [f"a workload's values were judged with {cut}" for cut in dict.fromkeys(cuts)]


def _limits(result: OpResult) -> list[str]:
    """The tightest fault, and the size of which least is known. JSON has them all."""
    faulty, unknown = tightest(result.limits, *FAULTY), tightest(result.limits, LimitKind.UNKNOWN)
    if faulty and unknown and faulty.factor <= unknown.factor:
        unknown = None
    lines = []
    for limit in filter(None, [faulty, unknown]):
        given = ", ".join(filter(None, [limit.others, limit.dtype]))
        lines.append(f"{limit.message} ({given})")
    if result.limits and not lines:
        refused = " or it is refused" if tightest(result.limits, LimitKind.REFUSED) else ""
        lines.append(f"no overflow or grid limit as one size grows, until memory is full{refused}")
    return lines


def detail_lines(result: OpResult) -> list[str]:
    lines = [line for error in result.errors[:1] for line in shorten(error).splitlines()]
    alike: dict[object, list[Failure]] = {}
    for failure in result.failures:
        finding = failure.finding
        alike.setdefault((finding.kind, finding.subject, finding.source), []).append(failure)
    for first, *others in alike.values():
        lines += failure_lines(
            first, [other.dtype for other in others if other.dtype != first.dtype]
        )
    for failure in {failure.known: failure for failure in reversed(result.known)}.values():
        lines += _labelled("known", f"{failure.known} ({failure.finding.kind} at {failure.case})")
    sections: dict[str, Sequence[str]] = {
        "replayed": _replayed(result),
        "tolerance": result.tolerances,
    }
    if result.status not in (Status.ERROR, Status.FAILED):
        configs = result.configs_never_reached
        more = [f"and {len(configs) - _MOST_LISTED} more"] * (len(configs) > _MOST_LISTED)
        sections |= {
            "unchecked": result.unchecked,
            "warning": list(map(_warning_text, result.warnings)),
            "catches": _sharpness_lines(result),
            "keeps": _listed(name for name in result.promised if result.guarantees.get(name)),
            "lacks": _lacks(result),
            "limit": _limits(result),
            "not run": [
                *_code_not_run(result),
                *(f"config {config}" for config in configs[:_MOST_LISTED]),
                *more,
            ]
            * bool(result.cases),
            "cut": _cuts(result),
            "note": result.notes,
        }
    for label, items in sections.items():
        lines += [line for item in items for line in _labelled(label, item)]
    return lines


def report(result: OpResult) -> str:
    details = textwrap.indent("\n".join(detail_lines(result)), "  ")
    title = result.label if result.import_error else f"{result.label}: {headline(result)}"
    return f"{title}\n{details}".rstrip()
