"""On a GPU: kernelgauge's medians beside `triton.testing.do_bench`'s, for the bundled kernels.

    python benchmarks/bench_do_bench.py [TARGET...]

Exits 1 if a kernel of over 100 µs differs by more than 3%, and 3 if there is no GPU.
"""

import sys
from statistics import median

import torch
from triton.testing import do_bench

from kernelgauge.generate.build import build_workload
from kernelgauge.model.op import Op, Workload, format_params
from kernelgauge.runner.bench.subjects import Subjects
from kernelgauge.runner.process.modules import load
from kernelgauge.runner.process.targets import discover
from kernelgauge.timing.cuda import CudaClock
from kernelgauge.timing.measure import measure_on_device
from kernelgauge.timing.stopping import Rule

SHORTEST_S = 100e-6
AGREEMENT = 0.03
TURNS = 3  # each timer goes in turn, since a card that heats up slows down


def both_medians(op: Op, workload: Workload, clock: CudaClock) -> tuple[float, float, float]:
    """Ours, do_bench's and the host's time to launch, in seconds, for the forward pass."""
    subjects = Subjects(op, build_workload(op, workload.params, workload.dtypes[0], "cuda"))
    trial, arguments = subjects.forward(op.kernel), subjects.passes.call().arguments
    clock.time([trial] * 2)
    launch_s = clock.hide_launch(trial)
    ours, theirs = [], []
    for _ in range(TURNS):
        measured = measure_on_device({op.name: trial}, clock, Rule(), subjects.recomputes)
        ours.append(median(measured[op.name].seconds))
        milliseconds = do_bench(lambda: op.kernel(**arguments), 100, 300, return_mode="median")
        theirs.append(milliseconds / 1e3)
    return median(ours), median(theirs), launch_s


def main(targets: list[str]) -> int:
    if not torch.cuda.is_available():
        print("not measured: there is no GPU")
        return 3
    clock, misses = CudaClock(), 0
    print(f"{clock.card}\n{'op':18} {'ours µs':>10} {'do_bench µs':>12} {'difference':>11}")
    for op in map(load, discover(targets)):
        for workload in op.workloads:
            ours, theirs, launch_s = both_medians(op, workload, clock)
            difference = ours / theirs - 1
            if theirs < SHORTEST_S:
                verdict = "too short to count"
            elif launch_s > ours:
                verdict = "not counted: do_bench times the launch, which takes longer"
            else:
                verdict = "ok" if abs(difference) <= AGREEMENT else "MISS"
            misses += verdict == "MISS"
            figures = f"{ours * 1e6:10.1f} {theirs * 1e6:12.1f} {difference:+11.1%}"
            print(
                f"{op.name:18} {figures}  {verdict}  {format_params(workload.params)}", flush=True
            )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
