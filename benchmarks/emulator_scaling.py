"""Show that the emulator's time grows linearly with the launch, and that its memory is bounded.

    python benchmarks/emulator_scaling.py

Working memory is the peak that a launch allocates beyond its tensors, race shadows included.
"""

import os
import sys
import time
import tracemalloc

SCALE = 10
MOST_GROWTH = 1.5 * SCALE  # the larger tensors no longer fit the cache
MOST_WORKING_BYTES = 500e6


def main() -> int:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import torch
    from emulator_cases import CASES, Case

    import kernelgauge as kg

    def measure(case: Case) -> tuple[float, int]:
        times = []
        for _ in range(6):
            start = time.process_time()
            case.launch()
            times.append(time.process_time() - start)
        torch.testing.assert_close(case.result.float(), case.expected(), rtol=2e-3, atol=2e-3)
        tracemalloc.start()
        case.launch()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return min(times[1:]), peak

    print(
        f"{'':32}{'time':>10}{f'at {SCALE}x':>11}{'growth':>8}"
        f"{'working':>11}{f'at {SCALE}x':>10}{'tensors':>10}"
    )
    missed = False
    with kg.emulate():
        for name, build in CASES.items():
            large = build(SCALE)
            (seconds, working), (large_seconds, large_working) = measure(build(1)), measure(large)
            growth = large_seconds / seconds
            print(
                f"{name:32}{seconds * 1e3:7.1f} ms{large_seconds * 1e3:8.1f} ms{growth:8.1f}"
                f"{working / 1e6:8.1f} MB{large_working / 1e6:7.1f} MB{large.nbytes / 1e6:7.1f} MB"
            )
            missed |= growth > MOST_GROWTH or large_working > MOST_WORKING_BYTES
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
