"""Time the emulator, with every check on, beside Triton's interpreter.

    python benchmarks/emulator_speed.py

Each side runs in a process of its own, on one thread, and must compute the right result. Times are
CPU time for a whole launch from Python, the least of several after a first that compiles.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

LEAST_MEAN, LEAST_EACH = 150, 50
REPEATS = {"emulator": 20, "interpreter": 2}


def measure(side: str) -> dict[str, float]:
    import torch
    from emulator_cases import CASES

    import kernelgauge as kg

    seconds = {}
    with kg.emulate() if side == "emulator" else contextlib.nullcontext():
        for name, build in CASES.items():
            case, times = build(1), []
            for _ in range(1 + REPEATS[side]):
                start = time.process_time()
                case.launch()
                times.append(time.process_time() - start)
            torch.testing.assert_close(case.result.float(), case.expected(), rtol=2e-3, atol=2e-3)
            seconds[name] = min(times[1:])
    return seconds


def in_own_process(side: str) -> dict[str, float]:
    settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    settings["TRITON_INTERPRET"] = str(int(side == "interpreter"))
    command = [sys.executable, __file__, side]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main() -> int:
    emulator, interpreter = map(in_own_process, REPEATS)
    ratios = {name: interpreter[name] / emulator[name] for name in emulator}
    print(f"{'':32}{'interpreter':>14}{'emulator':>13}{'times':>8}")
    for name, ratio in ratios.items():
        print(
            f"{name:32}{interpreter[name] * 1e3:11.1f} ms"
            f"{emulator[name] * 1e3:10.2f} ms{ratio:8.0f}"
        )
    mean = statistics.geometric_mean(ratios.values())
    print(f"{'geometric mean':59}{mean:8.0f}")
    return int(mean < LEAST_MEAN or min(ratios.values()) < LEAST_EACH)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1])))
    else:
        sys.exit(main())
