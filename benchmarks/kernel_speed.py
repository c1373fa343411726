"""The bundled kernels' H100 speed targets, beside what this machine's GPU measures.

    python benchmarks/kernel_speed.py [OP...] [--run RUN.json]

Exits 1 if a target is missed, and 3 if one could not be measured, as on a machine with no GPU.
"""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from first_run import script

from kernelgauge.bench.plan import INFO, BenchSettings
from kernelgauge.bench.scheduler import bench
from kernelgauge.model.op import format_params
from kernelgauge.reports.store.runfile import read_run
from kernelgauge.reports.store.schema import KERNEL, Run, Timing
from kernelgauge.workers.modules import load
from kernelgauge.workers.targets import discover

FORWARD, BACKWARD = ("forward",), ("backward",)


@dataclass(frozen=True)
class Target:
    what: str
    wanted: float
    measured: float | None


class Times:
    """The device times of one workload. A time that is flagged as doubtful counts as missing."""

    def __init__(self, run: Run, op: str, params: Mapping[str, Any]) -> None:
        place = op, format_params(params), "device"
        self._peak = run.machine.peak_gb_per_s
        self._timings: dict[tuple[str, str], Timing] = {
            (timing.subject, timing.phase): timing
            for timing in run.timings
            if (timing.op, timing.workload, timing.clock) == place and not timing.flags
        }

    def seconds(self, subject: str, phases: tuple[str, ...]) -> float | None:
        if any((subject, phase) not in self._timings for phase in phases):
            return None
        processes = (self._timings[subject, phase].samples for phase in phases)
        return sum(statistics.median(map(statistics.median, samples)) for samples in processes)

    def speedup(self, baseline: str, phases: tuple[str, ...], wanted: float) -> Target:
        ours, theirs = self.seconds(KERNEL, phases), self.seconds(baseline, phases)
        what = f"speed-up over {baseline}, {' and '.join(phases)}"
        return Target(what, wanted, theirs / ours if ours and theirs else None)

    def bandwidth(self, phase: str, wanted: float) -> Target:
        timing = self._timings.get((KERNEL, phase))
        share = timing.gb_per_s / self._peak if timing and timing.gb_per_s and self._peak else None
        return Target(f"share of copy bandwidth, {phase}", wanted, share)

    def tflops(self, flops: float, wanted: float) -> Target:
        seconds = self.seconds(KERNEL, FORWARD)
        return Target("TFLOP/s, forward", wanted, flops / seconds / 1e12 if seconds else None)


def targets_of(op: str, p: Mapping[str, Any], times: Times) -> Iterator[Target]:
    if op == "linear":
        yield times.speedup("torch", FORWARD, 0.95)
        yield times.speedup("torch", BACKWARD, 0.95)
    elif op == "fp8_linear":
        yield from (times.speedup("torch", phase, 1.5) for phase in (FORWARD, BACKWARD))
    elif op == "paged_attention":
        yield times.bandwidth("forward", 0.9)
    elif op == "attention":
        if p["queries"] == 8192:
            scores = p["batch"] * p["kv_heads"] * p["group"] * p["queries"] * p["keys"]
            yield times.tflops((2 if p["causal"] else 4) * scores * p["size"], 600)
    elif op == "moe":
        if p["held"] == 128:
            yield times.tflops(6 * p["tokens"] * p["top_k"] * p["hidden"] * p["intermediate"], 450)
    elif op == "transformer_layer":
        yield times.speedup("torch", FORWARD + BACKWARD, 1.3)
    elif op == "adamw":
        yield times.bandwidth("forward", 0.9)
        yield from (times.speedup(rival, FORWARD, 1.0) for rival in ("torch", "torch.compile"))
    else:
        yield times.bandwidth("forward", 0.9)
        yield times.bandwidth("backward", 0.8)
        for rival in ("torch.compile", "liger"):
            yield from (times.speedup(rival, phase, 1.0) for phase in (FORWARD, BACKWARD))


def verdict_of(target: Target, is_real: bool) -> tuple[str, float | None]:
    if target.measured is None:
        return "not measured", None
    if not is_real:
        return "ran", None
    return "met" if target.measured >= target.wanted else "MISSED", target.measured


def main() -> int:
    parser = script.parser_for(__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--run", type=Path, help="take the times from this run file")
    options = parser.parse_args()
    refs = discover(options.ops)
    if options.run is not None:
        run = read_run(options.run)
    elif torch.cuda.is_available():
        run = bench(refs, BenchSettings(device="cuda", targets=(), sweeps=False, processes=1))
    else:
        run = Run()
    card = run.machine.gpu or "none"
    is_real = script.is_measurement(options, card) and run.machine.runtime != script.REHEARSAL
    rows = []
    for op in map(load, refs):
        for workload in op.workloads:
            print(label := f"{op.name}: {format_params(workload.params)}")
            times = Times(run, op.name, workload.params)
            for target in targets_of(op.name, workload.params, times):
                verdict, measured = verdict_of(target, is_real)
                rows.append(
                    asdict(target) | {"of": label, "measured": measured, "verdict": verdict}
                )
                figure = "" if measured is None else f"{measured:.3g}"
                print(f"  {target.what:<46} wanted {target.wanted:<5g} {figure:<6} {verdict}")
    for note in run.notes:
        if note.level != INFO:
            print(f"{note.op} ({note.workload}): {note.message}")
    print(f"GPU: {card}" if is_real else f"{script.NO_MEASUREMENT} ({card})")
    script.write_result(options, card, {"is_measurement": is_real, "targets": rows})
    verdicts = {row["verdict"] for row in rows}
    if options.rehearse:  # A rehearsal has no `torch.compile`, and most of its times are flagged.
        return 0 if run.timings else 3
    return 1 if "MISSED" in verdicts else 3 if verdicts - {"met"} else 0


if __name__ == "__main__":
    script.run(main)
