"""Results as plain lines of text, for the terminal, pytest and JUnit alike."""

import itertools
import math
import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgauge.check.results import OpResult
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.guarantees import CONSEQUENCES, SELDOM_HELD, Guarantee
from kernelgauge.model.limits import FAULTY, LimitKind, tightest
from kernelgauge.model.status import Failure, Status

_WHERE = {"emulated": "emulated", "hardware": "on the GPU", "native": "on the CPU"}
REAL_DATA = "the bundle holds your real inputs and weights: mind whom you share it with"
_MOST_LISTED = 8
_MOST_CONDITIONS = 4
_MOST_SPANS = 4


def shorten(text: str) -> str:
    """Make the paths below the working directory relative to it."""
    here = str(Path.cwd())
    return text.replace(here + os.sep, "") if len(here) > 1 else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def labelled(label: str, text: str) -> list[str]:
    first, *rest = shorten(text).splitlines() or [""]
    return [f"{label:<10} {first}", *(f"{'':<10} {line}" for line in rest)]


def failure_lines(failure: Failure, also_in: Sequence[str] = ()) -> list[str]:
    finding = failure.finding
    lines = shorten(f"{finding.kind}: {finding.message}").splitlines()
    if failure.case or failure.circumstances:
        also = f" (fails in {' and '.join(also_in)} too)" if also_in else ""
        case = ", ".join(filter(None, [failure.case, failure.dtype]))
        lines += labelled("  case", case + also)
    details = {
        "  with": "\n".join(failure.circumstances),
        "  found": failure.found,
        "  worst": "\n".join(failure.worst),
    }
    for label, text in details.items():
        if text:
            lines += labelled(label, text)
    if failure.repro:
        lines.append(f"{'  repro':<10} {failure.repro}")
        if failure.has_real_data:
            lines += labelled("  data", REAL_DATA)
    return lines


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
    text = f"{counted(count, 'case')} {_WHERE[result.mode]}"
    if emulated := result.cases - count + result.emulated_cases:
        text += f" and {emulated} emulated"
    if result.cuda_archs:
        text += f" with __CUDA_ARCH__ {' and '.join(map(str, result.cuda_archs))}"
    text += f" ({dtypes})"
    if dry_runs := sum(part.workloads.dry_runs for part in result.parts):
        text += f", {counted(dry_runs, 'dry run')}"
    sliced = len(result.workloads_sliced)
    for count, how in ((result.workloads_judged - sliced, "in full"), (sliced, "in slices")):
        if count:
            text += f", {counted(count, 'workload')} {how}"
    return f"{text}; largest error {result.margin:.0%} of the allowance"


def _sharpness_lines(result: OpResult) -> list[str]:
    """The smallest error that each output's check would catch, in its least sensitive dtype."""
    groups: dict[tuple[float, bool], list[str]] = {}  # Outputs with the same answer share a line.
    by_dtype = [part.searched.outputs for part in result.parts]
    for name in sorted({name for outputs in by_dtype for name in outputs}):
        found = [outputs[name] for outputs in by_dtype if name in outputs]
        if sharpness := max(output.sharpness or 0 for output in found):
            judged = sum(output.judged for output in found) / sum(output.cases for output in found)
            share = f" (judged in {math.floor(100 * judged)}% of its cases)" if judged < 1 else ""
            power = 10.0 ** math.ceil(math.log10(sharpness))
            is_exact = all(output.exact for output in found)
            groups.setdefault((power, is_exact), []).append(name + share)
    lines = []
    for (power, is_exact), names in sorted(groups.items()):
        precision = "in float64" if is_exact else "in its own dtype"
        lines.append(
            f"a relative error of {power:g}, {precision}: {_in_brief(names, _MOST_LISTED)}"
        )
    return lines


def _replayed(result: OpResult) -> list[str]:
    count = sum(part.replay.count for part in result.parts)
    if not count:
        return []
    if not any(part.replay.fails_again for part in result.parts):
        outcome = "no new finding"
    elif count == 1:
        outcome = "it still fails"
    else:
        outcome = "at least one still fails"
    return [f"{counted(count, 'earlier failure')}: {outcome}"]


def _guarantees(result: OpResult) -> list[str]:
    """The declared ones that hold, and those that do not hold. The JSON has all that were tried."""
    lines = []
    if verified := [name for name in result.promised if result.guarantees.get(name)]:
        lines.append(f"verified: {', '.join(verified)}")
    # The warning about inputs that are not finite says more than a line here would.
    warned = {warning.finding.subject for warning in result.warnings}
    for name, holds in result.guarantees.items():
        is_worth_saying = name in result.promised or name not in SELDOM_HELD
        if not holds and is_worth_saying and name not in warned:
            lines.append(f"{name} does not hold: {CONSEQUENCES[Guarantee(name)]}")
    return lines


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


def _not_run(result: OpResult) -> list[str]:
    if not result.cases:
        return []
    configs = result.configs_never_reached
    lines = [*_code_not_run(result), *(f"config {config}" for config in configs[:_MOST_LISTED])]
    if len(configs) > _MOST_LISTED:
        lines.append(f"and {len(configs) - _MOST_LISTED} more")
    return lines


def _partly_judged(result: OpResult) -> list[str]:
    """The sizes of workloads that were judged only in part, since the memory cap allows no more."""
    cuts = (cut for workload in result.workloads_sliced for cut in workload.cuts)
    return [f"its values were judged only with {cut}" for cut in dict.fromkeys(cuts)]


def _limits(result: OpResult) -> list[str]:
    """The nearest limit that was found, and the nearest that is unknown. The JSON has them all."""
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
        lines += labelled("known", f"{failure.known} ({failure.finding.kind} at {failure.case})")
    sections: dict[str, Sequence[str]] = {
        "replayed": _replayed(result),
        "tolerance": result.tolerances,
    }
    if result.status not in (Status.ERROR, Status.FAILED):
        sections |= {
            "unchecked": result.unchecked,
            "warning": list(map(_warning_text, result.warnings)),
            "catches": _sharpness_lines(result),
            "guarantee": _guarantees(result),
            "limit": _limits(result),
            "not run": _not_run(result),
            "workload": _partly_judged(result),
            "note": result.notes,
        }
    for label, items in sections.items():
        lines += [line for item in items for line in labelled(label, item)]
    return lines


def report(result: OpResult) -> str:
    details = textwrap.indent("\n".join(detail_lines(result)), "  ")
    title = result.label if result.import_error else f"{result.label}: {headline(result)}"
    return f"{title}\n{details}".rstrip()
