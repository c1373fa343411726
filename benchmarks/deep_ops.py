"""The CPU time of checking deep ops, and how many cores one op in one dtype keeps busy.

It needs fla-core, and Linux. It measures the kernelgauge that Python imports.
"""

import argparse
import contextlib
import ctypes
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OPS = ("benchmarks/outside/more_ops.py::fla_delta_rule", "tests/inputs/judge/fla_gla.py::output")
PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds_of_children() -> float:
    """Workers are children of a fork server, which outlives the command and is adopted here."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-j", default="2", help="as for `kernelgauge check`")
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    worst = 0
    for op in OPS:
        command = [sys.executable, "-m", "kernelgauge", "check", str(ROOT / op), "-j", options.j]
        with tempfile.TemporaryDirectory() as folder:
            cpu_before, started = cpu_seconds_of_children(), time.monotonic()
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            wall = time.monotonic() - started
            cpu = cpu_seconds_of_children() - cpu_before
        print(done.stdout.partition("\n")[0] or done.stderr)
        print(f"  {cpu:.0f} s of CPU in {wall:.0f} s: {cpu / wall:.2f} cores", flush=True)
        worst = max(worst, done.returncode)
    return worst


if __name__ == "__main__":
    sys.exit(main())
