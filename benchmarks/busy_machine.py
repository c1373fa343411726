"""Judge a real pytest-benchmark history of unchanged code, as it is and with doublings planted.

    python benchmarks/busy_machine.py FOLDER [--record]

`--record` first makes such a history in FOLDER. Keep the machine busy with other work meanwhile.
"""

import argparse
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

from kernelgauge.reports.verdicts.assess import assess_folder, compare_runs

RUNS, NEARBY, HELD = 30, 5, 8
TIMES = ("min", "max", "mean", "median", "q1", "q3")
SUITE = """
import base64, collections, decimal, heapq, pickle, random, statistics, textwrap
import pytest

NUMBERS = random.Random(0).sample(range(10**6), 20_000)
TEXT = " ".join(map(str, NUMBERS[:2000]))
WORK = {
    "encode": lambda: base64.b85encode(TEXT[:900].encode()),
    "count": lambda: collections.Counter(TEXT),
    "divide": lambda: decimal.Decimal(1) / 7,
    "heap": lambda: heapq.nsmallest(50, NUMBERS),
    "pickle": lambda: pickle.dumps(NUMBERS),
    "mean": lambda: statistics.fmean(NUMBERS),
    "wrap": lambda: textwrap.wrap(TEXT),
    "split": lambda: TEXT.split(),
    "set": lambda: set(NUMBERS),
    "power": lambda: pow(3, 10**40, 10**60 + 7),
    "format": lambda: [f"{n:x}" for n in NUMBERS[:300]],
    "sort": lambda: sorted(NUMBERS, key=str),
}

@pytest.mark.parametrize("name", WORK)
def test_speed(benchmark, name):
    benchmark(WORK[name])
"""


def record(folder: Path) -> None:
    with TemporaryDirectory() as scratch:
        Path(scratch, "test_speed.py").write_text(SUITE)
        options = ["--benchmark-autosave", f"--benchmark-storage={folder.resolve()}"]
        for _ in range(RUNS):
            command = [sys.executable, "-m", "pytest", "--benchmark-max-time=0.04", *options]
            subprocess.run(command, cwd=scratch, check=True, capture_output=True)


def regressed(documents: list[dict], doubled: str = "") -> set[str]:
    """In this order. The series `doubled` takes twice as long in the last runs."""
    with TemporaryDirectory() as scratch:
        for at, document in enumerate(json.loads(json.dumps(documents))):
            document["datetime"] = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(at)).isoformat()
            for one in document["benchmarks"]:
                if one["fullname"] == doubled and at >= len(documents) - HELD:
                    one["stats"] |= {name: 2 * one["stats"][name] for name in TIMES}
            Path(scratch, f"{at}.json").write_text(json.dumps(document))
        return {row.series.op for row in assess_folder(Path(scratch)).regressions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    if options.record:
        record(options.folder)
    files = sorted(options.folder.rglob("*.json"))
    pairs = [(a, b) for a, b in permutations(range(len(files)), 2) if abs(a - b) <= NEARBY]
    alarms = sum(bool(compare_runs(files[a], files[b]).regressions) for a, b in pairs)
    print(f"compare: an alarm on {alarms} of {len(pairs)} pairs, at most {NEARBY} runs apart")
    documents = [json.loads(file.read_text()) for file in files]
    names = [one["fullname"] for one in documents[0]["benchmarks"]]
    for order, runs in (("in order", documents), ("in reverse", documents[::-1])):
        nights = sum(bool(regressed(runs[:count])) for count in range(2, len(runs) + 1))
        missed = [name for name in names if name not in regressed(runs, name)]
        print(
            f"report {order}: {len(regressed(runs))} regressions, and an alarm on {nights} of "
            f"{len(runs) - 1} nights; a doubling is found in {len(names) - len(missed)} of "
            f"{len(names)} series" + f", not in {', '.join(missed)}" * bool(missed)
        )


if __name__ == "__main__":
    main()
