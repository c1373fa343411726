"""Put what the workers measured into the records of a run file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import torch

from kernelgauge.bench.plan import INFO, NOT_COMPARED, Sampled
from kernelgauge.measure.timing.measure import BELOW_ROOFLINE
from kernelgauge.measure.timing.roofline import Roofline, Work
from kernelgauge.model.errors import UsageError
from kernelgauge.model.gpus import GPUS
from kernelgauge.reports.store.metrics import FLOOR
from kernelgauge.reports.store.schema import Cost, Note, Run, Timing
from kernelgauge.workers.git import git
from kernelgauge.workers.machine import describe_machine, installed_versions

_Pass = tuple[str, str, str, str]  # op, workload, dtype, phase


@dataclass(frozen=True)
class Card:
    name: str
    roofline: Roofline | None  # None if another process was using the card
    state: Mapping[str, str] = field(default_factory=dict)


def _git(folder: Path, *arguments: str) -> str:
    try:
        return git(folder, *arguments).encode(errors="replace").decode()
    except UsageError:  # a run needs no repository
        return ""


def empty_run(card: Card | None, files: Sequence[str] = ()) -> Run:
    """A run with no figures, at the commit of the ops' repository or else of the current folder."""
    folder = Path.cwd()
    if files and _git(Path(files[0]).parent, "ls-files", files[0]):
        folder = Path(files[0]).parent
    machine, versions = describe_machine(), installed_versions()
    if card is not None:
        machine = replace(
            machine,
            gpu=card.name,
            state={name: value for name, value in card.state.items() if name != "driver"},
        )
        if roofline := card.roofline:
            machine = replace(
                machine,
                peak_gb_per_s=roofline.bytes_per_s / 1e9,
                peak_tflops={name: rate / 1e12 for name, rate in roofline.flops_per_s.items()},
            )
        versions["cuda"] = torch.version.cuda or torch.version.hip or ""
        versions["driver"] = card.state.get("driver", "")
    return Run(
        commit=_git(folder, "rev-parse", "HEAD"),
        branch=_git(folder, "branch", "--show-current"),
        dirty=bool(_git(folder, "status", "--porcelain", "--untracked-files=no")),
        machine=machine,
        versions=versions,
    )


def _by_pass(costs: Sequence[Cost]) -> dict[_Pass, dict[str, Cost]]:
    by_pass: defaultdict[_Pass, dict[str, Cost]] = defaultdict(dict)
    for cost in costs:
        if not (cost.kernel or cost.target):
            by_pass[cost.op, cost.workload, cost.dtype, cost.phase][cost.metric] = cost
    return by_pass


def _floors(costs: Sequence[Cost], card: Card | None) -> dict[_Pass, float]:
    """Each pass's floor on the card that took the times, if that exact model is in `GPUS`."""
    return {
        (cost.op, cost.workload, cost.dtype, cost.phase): cost.value
        for cost in costs
        if cost.metric == FLOOR and card is not None and GPUS[cost.target].name == card.name
    }


def _with_rates(timing: Timing, costs: Mapping[str, Cost], roofline: Roofline | None) -> Timing:
    """Rates count the least bytes, so a subject gains nothing by moving more than it must."""
    seconds = median(map(median, timing.samples))
    if seconds <= 0 or "bytes_read" not in costs:
        return timing
    least = round((costs["bytes_read"].least or 0) + (costs["bytes_written"].least or 0))
    timing = replace(timing, gb_per_s=least / seconds / 1e9)
    if "dot_flops" not in costs:  # the work depends on values; only the tensors' sizes are sure
        return timing
    work = Work(least, round(costs["flops"].value), round(costs["dot_flops"].value))
    timing = replace(timing, tflops=(work.dot_flops or work.flops) / seconds / 1e12)
    # A baseline that is not compared may do other work than the kernel.
    if roofline is None or not timing.compared:
        return timing
    if roofline.is_impossible(work, seconds):
        timing = replace(timing, flags=(*timing.flags, BELOW_ROOFLINE))
    return replace(timing, roofline_share=roofline.share(work, timing.dtype, seconds))


def timings_of(
    sampled: Sequence[Sampled], costs: Sequence[Cost], card: Card | None
) -> tuple[list[Timing], list[Note]]:
    series: defaultdict[tuple[object, ...], list[Sampled]] = defaultdict(list)
    for message in sampled:
        series[message.cell, message.phase, message.subject, message.clock].append(message)
    by_pass, floors = _by_pass(costs), _floors(costs, card)
    timings, notes = [], []
    for messages in series.values():
        first = messages[0]
        processes = [message.measured for message in messages]
        peaks = [process.peak_memory for process in processes if process.peak_memory is not None]
        timing = Timing(
            **first.cell.place(),
            phase=first.phase,
            subject=first.subject,
            clock=first.clock,
            # Digits beyond these are noise, and would double the size of a history.
            samples=tuple(
                tuple(float(f"{s:.4g}") for s in process.seconds) for process in processes
            ),
            yardstick=tuple(
                process.yardstick for process in processes if process.yardstick is not None
            ),
            peak_memory=max(peaks, default=None),
            flags=tuple(dict.fromkeys(flag for process in processes for flag in process.flags)),
            compared=first.compared,
        )
        key = (timing.op, timing.workload, timing.dtype, timing.phase)
        if card is not None and timing.clock == "device":
            timing = _with_rates(timing, by_pass.get(key, {}), card.roofline)
            if timing.compared:
                timing = replace(timing, floor=floors.get(key))
        timings.append(timing)
        if not first.compared:
            text = f"{first.subject} was not compared: its values differ on purpose"
            notes.append(first.cell.note(INFO, text, NOT_COMPARED))
        if any(process.graphed for process in processes):
            text = f"{first.subject} was timed as a CUDA graph in the {first.phase} pass"
            notes.append(first.cell.note(INFO, text, "cuda_graph"))
    return timings, notes
