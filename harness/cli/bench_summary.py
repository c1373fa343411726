"""Print what `bench` measured."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median
from typing import TypeVar

from rich.text import Text

from kernelgauge.cli.common import console
from kernelgauge.model.gpus import GPUS
from kernelgauge.reports.store.metrics import FLOOR, format_value, plural
from kernelgauge.reports.store.schema import KERNEL, Cost, Note, Run, Timing

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_STYLES = {"error": "red", "finding": "red", "unchecked": "yellow", "info": "dim"}
_CLOCKS = {
    "device": "device time on {gpu}",
    "wall": "wall time on the CPU",
    "host": "host time with launches stubbed",
}


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: defaultdict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int) -> None:
    """Print plain columns, which a narrow log neither wraps nor cuts. Empty ones are left out."""
    if not rows:
        return
    kept = [at for at in range(len(header)) if any(row[at] for row in rows)]
    widths = {at: max(len(row[at]) for row in (header, *rows)) for at in kept}
    for row in (header, *rows):
        cells = (f"{row[at]:{'<' if at < labels else '>'}{widths[at]}}" for at in kept)
        console.print(f"  {'  '.join(cells)}".rstrip(), style="dim" if row is header else None)


def _seconds(timing: Timing) -> float:
    return median(map(median, timing.samples))


def _time(timing: Timing) -> str:
    return format_value(_seconds(timing), "wall_time") + ("?" if timing.flags else "")


def _figure(value: float, metric: str, is_estimate: bool) -> str:
    text = format_value(value, metric)
    return f"~{text}" if is_estimate else text


def _cost_row(costs: Sequence[Cost], host: Sequence[Timing]) -> list[str]:
    found = {cost.metric: cost for cost in costs}

    def shown(metric: str) -> str:
        cost = found.get(metric)
        return _figure(cost.value, metric, cost.estimate) if cost else ""

    moved = [found[metric] for metric in ("bytes_read", "bytes_written") if metric in found]
    total, least = sum(cost.value for cost in moved), sum(cost.least or 0 for cost in moved)
    first = costs[0]
    return [
        first.dtype,
        first.phase,
        shown("launches"),
        _figure(total, "bytes_read", moved[0].estimate) if moved else "",
        f"{total / least:.2f}x" if least else "",
        *map(shown, ("flops", "peak_allocation", "host_syncs", "compiles")),
        next((_time(t) for t in host if (t.dtype, t.phase) == (first.dtype, first.phase)), ""),
    ]


def _time_rows(timings: Sequence[Timing]) -> list[list[str]]:
    rows = []
    for same_pass in _grouped(timings, lambda timing: (timing.dtype, timing.phase)).values():
        kernel = next((_seconds(timing) for timing in same_pass if timing.subject == KERNEL), 0.0)
        for timing in same_pass:
            medians = [median(samples) for samples in timing.samples]
            spread = (max(medians) - min(medians)) / 2 / (_seconds(timing) or 1)
            is_rival = timing.subject != KERNEL
            rows.append(
                [
                    timing.dtype,
                    timing.phase,
                    timing.subject if timing.compared else f"{timing.subject} (not compared)",
                    _time(timing),
                    f"±{spread:.1%}" if len(medians) > 1 else "",
                    f"{_seconds(timing) / kernel:.2f}x" if kernel and is_rival else "",
                    f"{timing.gb_per_s:,.0f}" if timing.gb_per_s else "",
                    f"{timing.tflops:,.1f}" if timing.tflops else "",
                    f"{_seconds(timing) / timing.floor:.2f}x" if timing.floor else "",
                    f"{timing.roofline_share:.0%}" if timing.roofline_share else "",
                    format_value(timing.peak_memory, "peak_allocation"),
                ]
            )
    return rows


def _print_cards(costs: Sequence[Cost]) -> None:
    """Each pass's floor on each card, and the share of that card which its launches fill."""
    compiled = {cost.target for cost in costs if cost.metric == "fill"}
    floors = [
        cost for card in GPUS for cost in costs if (cost.metric, cost.target) == (FLOOR, card)
    ]
    floors = [cost for cost in floors if GPUS[cost.target].arch in compiled] or floors
    fills = {(c.dtype, c.phase, c.target): c.value for c in costs if c.metric == "fill"}
    rows = []
    for (dtype, phase), own in _grouped(floors, lambda cost: (cost.dtype, cost.phase)).items():
        rows.append([dtype, phase])
        for floor in own:
            text = _figure(floor.value, FLOOR, floor.estimate)
            if fill := fills.get((dtype, phase, GPUS[floor.target].arch)):
                text += f", {format_value(fill, 'fill')}"
            rows[-1].append(text)
    cards = dict.fromkeys(floor.target for floor in floors)
    _table(
        ["dtype", "pass", *(f"{card} floor" + (", fill" if fills else "") for card in cards)],
        rows,
        labels=2,
    )


def _print_workload(costs: Sequence[Cost], timings: Sequence[Timing]) -> None:
    host = [timing for timing in timings if timing.clock == "host"]
    whole = [cost for cost in costs if not cost.target]
    passes = _grouped(whole, lambda cost: (cost.dtype, cost.phase)).values()
    header = ["dtype", "pass", "launches", "moved", "of least", "FLOPs", "peak", "syncs"]
    _table([*header, "compiles", "host"], [_cost_row(found, host) for found in passes], labels=2)
    _print_cards(costs)
    header = ["dtype", "pass", "subject", "time", "spread", "vs kernel", "GB/s", "TFLOP/s"]
    rows = _time_rows([timing for timing in timings if timing.clock != "host"])
    _table([*header, "vs floor", "roofline", "peak"], rows, labels=3)


def _print_kernels(op: str, costs: Sequence[Cost]) -> None:
    targets = sorted({cost.target for cost in costs}, key=lambda t: (t[0] != "s", len(t), t))

    def worst(found: Sequence[Cost], metric: str, show: Callable[[float], str]) -> str:
        by_target = _grouped((c for c in found if c.metric == metric), lambda c: c.target)
        values = [
            (min if same[0].worse == "lower" else max)(cost.value for cost in same)
            for same in by_target.values()
        ]
        shown = dict(zip(by_target, map(show, values), strict=True))
        return "/".join(shown.get(target, "-") for target in targets) if any(values) else ""

    count = "{:.0f}".format
    rows = [
        [
            kernel,
            worst(found, "registers", count),
            worst(found, "spills", count),
            worst(found, "shared_memory", lambda size: str(math.ceil(size / 1024))),
            worst(found, "access_width", count),
            worst(found, "tensor_cores", lambda level: ("no", "mma", "async")[int(level)]),
            worst(found, "pipeline", count),
            worst(found, "float64", count),
        ]
        for kernel, found in _grouped(costs, lambda cost: cost.kernel).items()
    ]
    console.print(Text.assemble((op, "bold"), f"  compiled for {'/'.join(targets)}, at its worst"))
    header = ["kernel", "registers", "spill bytes", "shared KiB", "load bits", "tensor cores"]
    _table([*header, "pipeline", "float64 ops"], rows, labels=1)


def _print_errors(op: str, costs: Sequence[Cost]) -> None:
    dtypes = list(dict.fromkeys(cost.dtype for cost in costs))
    rows = []
    for name, found in _grouped(costs, lambda cost: cost.kernel).items():
        values = {cost.dtype: f"{cost.value:.1f}x" for cost in found}
        rows.append([name, *(values.get(dtype, "") for dtype in dtypes)])
    console.print(Text.assemble((op, "bold"), "  RMS error, over that of rounding once"))
    _table(["output", *dtypes], rows, labels=1)


def _print_notes(run: Run) -> None:
    flagged = [
        Note(
            level="flagged",
            message=f"the {timing.phase} {timing.clock} time of {timing.subject}: {flag}",
            op=timing.op,
            workload=timing.workload,
            dtype=timing.dtype,
        )
        for timing in run.timings
        for flag in timing.flags
    ]
    rank = ["info", "flagged", "unchecked", "finding", "error"]
    notes = sorted([*run.notes, *flagged], key=lambda note: rank.index(note.level))
    for (level, op, message), same in _grouped(notes, lambda n: (n.level, n.op, n.message)).items():
        workloads = list(dict.fromkeys(note.workload for note in same))
        where = workloads[0] if len(workloads) == 1 else plural(len(workloads), "workload")
        dtypes = ", ".join(dict.fromkeys(note.dtype for note in same))
        place = f" ({'; '.join(filter(None, [where, dtypes]))})" if where or dtypes else ""
        label = (f"{'note' if level == 'info' else level}: ", _STYLES.get(level, "yellow"))
        console.print(Text.assemble(label, f"{op}{place}: " if op else "", message))


def print_summary(run: Run) -> None:
    ops = dict.fromkeys([cost.op for cost in run.costs] + [timing.op for timing in run.timings])
    costs, timings = _grouped(run.costs, lambda c: c.op), _grouped(run.timings, lambda t: t.op)
    for op in ops:
        whole = _grouped((cost for cost in costs[op] if not cost.kernel), lambda c: c.workload)
        timed = _grouped(timings[op], lambda timing: timing.workload)
        for workload in dict.fromkeys([*whole, *timed]):
            console.print(Text.assemble((op, "bold"), f"  {workload}"))
            _print_workload(whole[workload], timed[workload])
        if compiled := [cost for cost in costs[op] if cost.kernel and cost.metric != "rms_error"]:
            _print_kernels(op, compiled)
        if errors := [cost for cost in costs[op] if cost.metric == "rms_error"]:
            _print_errors(op, errors)
        console.print()
    _print_notes(run)

    clocks = {timing.clock for timing in run.timings}
    dry_run = any(not cost.target for cost in run.costs)
    kinds = ["costs from a dry run"] if dry_run else []
    kinds += [text.format(gpu=run.machine.gpu) for name, text in _CLOCKS.items() if name in clocks]
    measured = f"{plural(len(ops), 'op')} measured"
    sentences = [f"{measured}: {', '.join(kinds)}" if kinds else measured]
    if dry_run and not run.machine.gpu:
        sentences.append("No GPU was used, so there is no device time")
    if any(cost.estimate for cost in run.costs):
        sentences.append("~ marks an estimate")
    console.print(f"{'. '.join(sentences)}.")
