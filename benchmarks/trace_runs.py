"""What `kernelgauge trace` costs an emulated run, and that it changes none of its losses.

    python benchmarks/trace_runs.py [llama] [small] [judged]

`llama` trains a small Llama with Liger's kernels for 20 steps. `small` makes 10,000 tiny calls.
`judged` makes the same calls, and judges some against their reference. Times are the CPU seconds of
all processes, start-up included. It exits 1 if a target is missed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

SUBJECTS = Path(__file__).with_name("trace_subjects.py")
MOST_ADDED = 0.25  # of the run's time, with no reference
MOST_GROWTH_KIB = 2048  # from 1,000 calls to 10,000, beyond that of the run alone
RUNS = {"llama": ("llama", "20"), "small": ("small", "10000"), "judged": ("small", "10000")}


def run(words: list[str], folder: str) -> tuple[dict, float]:
    """The subject's own line of JSON, and the CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise SystemExit(f"exit code {done.returncode}:\n{done.stdout}{done.stderr}")
    line = next(line for line in done.stdout.splitlines() if line.startswith('{"losses"'))
    return json.loads(line), after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def growth(output: dict) -> int:
    first, last = output["memory"].values()
    return last - first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="|".join(RUNS))
    parser.add_argument("--every", default="100", help="for `judged`: judge every N-th call")
    options, missed, alone = parser.parse_args(), False, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.runs or RUNS:
            subject = [sys.executable, str(SUBJECTS), *RUNS[name]]
            if RUNS[name] not in alone:
                run([*subject[:-1], "1"], folder)  # This fills the caches of compiled kernels.
                alone[RUNS[name]] = run(subject, folder)
            plain, plain_s = alone[RUNS[name]]
            trace = [sys.executable, "-m", "kernelgauge", "trace", "--json", "trace.json"]
            if name == "judged":
                trace += ["softmax", "--every", options.every]
            traced, traced_s = run([*trace, "--", *subject], folder)
            calls = json.loads(Path(folder, "trace.json").read_text())["calls"]
            added, is_same = traced_s / plain_s - 1, traced["losses"] == plain["losses"]
            print(
                f"{name}: {calls:,} calls judged with no alarm; {plain_s:.1f} s alone and "
                f"{traced_s:.1f} s traced ({added:+.0%}); the same losses: {is_same}"
            )
            missed |= not is_same or (name != "judged" and added > MOST_ADDED)
            if "memory" in plain:
                print(f"  memory grew by {growth(traced):,} KiB, and {growth(plain):,} KiB alone")
                missed |= growth(traced) - growth(plain) > MOST_GROWTH_KIB
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
