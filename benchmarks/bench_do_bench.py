"""On a GPU: kernelgauge's medians against `triton.testing.do_bench`'s.

    python benchmarks/bench_do_bench.py [TARGET...] [--torch]

No kernel is verified here, so an op gets only the difference of the two, and no time. `--torch`
takes some of torch's own operators in place of the ops, and also gives their times.
Exits 1 if a kernel of over 100 µs differs by more than 3%, and 3 if there is no GPU.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from first_run import script, turns
from first_run.compiling import CompileJob, compile_now, kernel_as_timed
from triton.testing import do_bench

from kernelgauge.bench.subjects import Subjects
from kernelgauge.exit_codes import ExitCode
from kernelgauge.generate.build import build_workload
from kernelgauge.measure.timing.clock import TimedCall
from kernelgauge.measure.timing.cuda import CudaClock
from kernelgauge.measure.timing.measure import measure_on_device
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.model.op import OpRef, format_params
from kernelgauge.reports.store.schema import KERNEL
from kernelgauge.workers import device_lock
from kernelgauge.workers.modules import load

SHORTEST_S = 100e-6
AGREEMENT = 0.03
TURNS = 3  # Each timer goes in turn, since a card that heats up slows down.
RULE = Rule(warm_at_most_s=0.3, sample_at_most_s=0.25)
WARM_UP_MS, REPEAT_MS = 50, 200
MISS = "MISS"


@dataclass(frozen=True)
class Subject:
    """One forward pass, in the form that each of the two timers takes."""

    label: str
    ours: TimedCall
    theirs: Callable[[], object]
    recomputes: Callable[[TimedCall], bool] = lambda call: True


def operators_of_torch(is_tiny: bool) -> Iterator[Subject]:
    """A short and a long one that memory limits, and one that arithmetic limits."""
    for side in (32,) if is_tiny else (1024, 16384):
        call = torch.randn(side, side, dtype=torch.bfloat16, device="cuda").neg
        yield Subject(f"torch.neg, {side} x {side}", TimedCall(call), call)
    side = 32 if is_tiny else 4096
    call = functools.partial(
        torch.mm, *torch.randn(2, side, side, dtype=torch.bfloat16, device="cuda")
    )
    yield Subject(f"torch.mm, {side} x {side}", TimedCall(call), call)


def kernels_of(refs: Sequence[OpRef]) -> Iterator[Subject]:
    for op in map(load, refs):
        for workload in op.workloads:
            subjects = Subjects(op, build_workload(op, workload.params, workload.dtypes[0], "cuda"))
            call = functools.partial(op.kernel, **subjects.passes.call().arguments)
            label = f"{op.name}: {format_params(workload.params)}"
            yield Subject(label, subjects.forward(op.kernel), call, subjects.recomputes)


def verdict_of(ours_s: float, theirs_s: float, launch_s: float) -> str:
    if theirs_s < SHORTEST_S:
        return "too short to count"
    if launch_s > ours_s:
        return "not counted: do_bench times the launch, which takes longer"
    return "ok" if abs(ours_s / theirs_s - 1) <= AGREEMENT else MISS


def compare(subject: Subject, clock: CudaClock, is_real: bool, shows_times: bool) -> dict[str, Any]:
    clock.time([subject.ours] * 2)
    launch_s = clock.hide_launch(subject.ours)
    rule = RULE if is_real else script.REHEARSAL_RULE
    durations = (WARM_UP_MS, REPEAT_MS) if is_real else (1, 1)
    ours, theirs = [], []
    for _ in range(TURNS if is_real else 1):
        measured = measure_on_device({KERNEL: subject.ours}, clock, rule, subject.recomputes)
        ours.append(median(measured[KERNEL].seconds))
        theirs.append(do_bench(subject.theirs, *durations, return_mode="median") / 1e3)
    ours_s, theirs_s = median(ours), median(theirs)
    row: dict[str, Any] = {"subject": subject.label, "verdict": "ran"}
    if is_real:
        row["verdict"] = verdict_of(ours_s, theirs_s, launch_s)
        row["difference"] = ours_s / theirs_s - 1
    if is_real and shows_times:
        row |= {"ours_s": ours_s, "do_bench_s": theirs_s}
    return row


def line_of(row: dict[str, Any]) -> str:
    line = f"{row['verdict']}  {row['subject']}"
    if "difference" in row:
        line = f"{row['difference']:+7.1%}  {line}"
    if "ours_s" in row:
        line += f" ({row['ours_s'] * 1e6:.1f} µs against {row['do_bench_s'] * 1e6:.1f} µs)"
    return line


def main() -> int:
    parser = script.parser_for(__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET")
    parser.add_argument("--torch", action="store_true", help="time torch's own operators")
    options = parser.parse_args()
    refs = script.survey(None if options.torch else options.targets).refs
    compile_now([CompileJob(ref, kernel_as_timed) for ref in refs])
    turns.wait_for_turn()

    rows: list[dict[str, Any]] = []
    with device_lock.exclusive(torch.device("cuda")):
        clock = CudaClock()
        is_real = script.is_measurement(options, clock.card)
        script.print_card(options, clock.card)
        for subject in operators_of_torch(not is_real) if options.torch else kernels_of(refs):
            rows.append(compare(subject, clock, is_real, shows_times=options.torch))
            print(line_of(rows[-1]), flush=True)
            script.write_result(options, clock.card, {"rows": rows})
    if not rows:
        print("not measured: no op has a workload")
        return ExitCode.UNCHECKED
    return ExitCode.FAILED if any(row["verdict"] == MISS for row in rows) else ExitCode.OK


if __name__ == "__main__":
    script.run(main)
