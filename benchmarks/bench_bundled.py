"""The time and memory that `kernelgauge bench` takes for the bundled ops, with no GPU.

    python benchmarks/bench_bundled.py [--warm]

Runs once to fill the compile cache, unless it is `--warm` already, and measures a second run on
two cores. Exits 1 if that takes over 5 minutes or 4 GB.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

MOST_SECONDS = 300
MOST_BYTES = 4e9
COMMAND = [sys.executable, "-m", "kernelgauge", "bench", "--device", "cpu"]


def family(pid: int) -> list[int]:
    children: list[str] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            children += (thread / "children").read_text().split()
    return [pid, *(member for child in children for member in family(int(child)))]


def usage(pid: int) -> tuple[int, float]:
    """The bytes held, shared pages counting in part, and the CPU seconds, ended children's too."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    except OSError:
        return 0, 0.0
    held = sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return held, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def main(warm: bool) -> int:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if not warm:
        start = time.perf_counter()
        subprocess.run(COMMAND, stdout=subprocess.DEVNULL)
        print(f"first run: {time.perf_counter() - start:.0f} s")
    start, peak, cpu = time.perf_counter(), 0, 0.0
    process = subprocess.Popen(COMMAND)
    while process.poll() is None:
        used = [usage(pid) for pid in family(process.pid)]
        peak = max(peak, sum(held for held, _ in used))
        cpu = max(cpu, sum(seconds for _, seconds in used))
        time.sleep(0.5)
    seconds = time.perf_counter() - start
    print(
        f"warm run: exit {process.returncode}, {seconds:.0f} s ({cpu:.0f} s of CPU), "
        f"{peak / 1e9:.2f} GB in all processes, load average {os.getloadavg()[1]:.1f}"
    )
    return int(process.returncode != 0 or seconds > MOST_SECONDS or peak > MOST_BYTES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--warm", action="store_true", help="skip the run that fills the cache")
    sys.exit(main(parser.parse_args().warm))
