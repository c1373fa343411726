"""Measure the nightly gate on simulated histories: false alarms, power, scale and bad files.

python benchmarks/report_gate.py [--seed N] [--only alarms|steps|noise|scale|files]
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
from report_files import bad_files, scale
from scipy import stats

from kernelgauge.reports.store.history import Point
from kernelgauge.reports.store.schema import Run
from kernelgauge.reports.store.series import Series
from kernelgauge.reports.verdicts.outcome import Verdict
from kernelgauge.reports.verdicts.trends import DEFAULT_THRESHOLD, judge_trends
from kernelgauge.reports.verdicts.waiving import Waivers

SERIES, NOISE, BEHIND = 200, 0.02, 30
NIGHTS = 100  # judged in each unchanged history, from its sixth run
WINDOW = 3  # the nights that Mann-Whitney sets against all the earlier ones
OTHER_NOISE = ["uneven", "heavy tails", "persistent", "bad machine"]
START = datetime(2026, 1, 1, tzinfo=UTC)
RUNS = [Run(commit=str(night), time=START + timedelta(night)) for night in range(NIGHTS + 10)]

# From log times (series by night) to the series that alarm tonight, and the first night blamed.
Gate = Callable[[np.ndarray], dict[int, int]]


def kernelgauge(logs: np.ndarray) -> dict[int, int]:
    tracks = {
        Series(str(index)): (RUNS[: len(row)], [Point(value, 0, 1, False) for value in row])
        for index, row in enumerate(np.exp(logs).tolist())
    }
    rows = judge_trends("device", "", tracks, lambda _: DEFAULT_THRESHOLD, Waivers())
    return {
        int(row.series.op): int(row.onset.by_commit)
        for row in rows
        if row.verdict is Verdict.REGRESSED and row.onset
    }


def fixed_threshold(logs: np.ndarray) -> dict[int, int]:
    slower = logs[:, -1] - np.median(logs[:, :-1], axis=1) > np.log(1.05)
    return dict.fromkeys(np.flatnonzero(slower).tolist(), logs.shape[1] - 1)


def mann_whitney(logs: np.ndarray) -> dict[int, int]:
    test = stats.mannwhitneyu(logs[:, -WINDOW:], logs[:, :-WINDOW], alternative="greater", axis=1)
    return dict.fromkeys(np.flatnonzero(test.pvalue < 0.05).tolist(), logs.shape[1] - WINDOW)


GATES: dict[str, Gate] = {
    "kernelgauge": kernelgauge,
    "fixed 5%": fixed_threshold,
    "Mann-Whitney": mann_whitney,
}


def unchanged(rng: np.random.Generator, nights: int, kind: str = "mixed") -> np.ndarray:
    """The last series always has plain noise, for a step to be planted in."""
    logs = rng.normal(0, NOISE, (SERIES, nights))
    bimodal, outlying = logs[:30], logs[30:60]
    share, gap = rng.uniform(0.1, 0.5, (30, 1)), rng.uniform(0.04, 0.2, (30, 1))
    if kind == "uneven":
        logs[:-1] *= rng.lognormal(0, 0.7, (SERIES - 1, 1))
    if kind == "heavy tails":
        logs[:-1] = NOISE * rng.standard_t(3, (SERIES - 1, nights))
    if kind == "persistent":
        for night in range(1, nights):
            logs[:-1, night] = 0.5 * logs[:-1, night - 1] + 0.75**0.5 * logs[:-1, night]
    if kind == "bad machine":
        logs[:-1] += rng.normal(0, NOISE, nights) + 0.25 * (rng.random(nights) < 0.03)
    bimodal += gap * (rng.random(bimodal.shape) < share)
    outlying += rng.uniform(0.1, 0.6, outlying.shape) * (rng.random(outlying.shape) < 0.04)
    return logs


def false_alarms(rng: np.random.Generator, histories: int, kind: str) -> list[str]:
    alarms = dict.fromkeys(GATES, 0)
    for _ in range(histories):
        logs = unchanged(rng, NIGHTS + 5, kind)
        for night in range(6, NIGHTS + 6):
            for name, gate in GATES.items():
                alarms[name] += bool(gate(logs[:, :night]))
    return [f"{count / (histories * NIGHTS):.1%}" for count in alarms.values()]


@dataclass(frozen=True)
class Step:
    size: float
    within: int  # nights
    placed: bool  # must the first night be named to within one run?

    def found(self, gate: Gate, logs: np.ndarray) -> bool:
        for night in range(self.within, 0, -1):
            blamed = gate(logs[:, : BEHIND + night]).get(SERIES - 1)
            if blamed is not None and (not self.placed or abs(blamed - BEHIND) <= 1):
                return True
        return False


def power(rng: np.random.Generator, trials: int, step: Step) -> list[str]:
    found = dict.fromkeys(GATES, 0)
    for _ in range(trials):
        logs = unchanged(rng, BEHIND + step.within)
        logs[-1, BEHIND:] += np.log1p(step.size)
        for name, gate in GATES.items():
            found[name] += step.found(gate, logs)
    return [f"{count / trials:.1%}" for count in found.values()]


def alarm_rows(seed: int, histories: int, kinds: list[str]) -> Iterator[list[str]]:
    yield [f"nights with a false alarm, of {histories * NIGHTS}", *GATES]
    for kind in kinds:
        yield [kind, *false_alarms(np.random.default_rng(seed), histories, kind)]


def step_rows(seed: int, trials: int) -> Iterator[list[str]]:
    yield [f"steps found, of {trials}", *GATES]
    steps = {
        "10% in 3 nights, and placed": Step(0.10, 3, placed=True),
        "5% in 10 nights": Step(0.05, 10, placed=False),
    }
    for title, step in steps.items():
        yield [title, *power(np.random.default_rng(seed), trials, step)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["alarms", "steps", "noise", "scale", "files"])
    parser.add_argument("--histories", type=int, default=10, help="for false alarms")
    parser.add_argument("--trials", type=int, default=400, help="for each step")
    args = parser.parse_args()
    parts = {
        "alarms": alarm_rows(args.seed, args.histories, ["mixed"]),
        "steps": step_rows(args.seed, args.trials),
        "noise": alarm_rows(args.seed, max(args.histories // 5, 1), OTHER_NOISE),
        "scale": scale(args.seed),
        "files": bad_files(args.seed),
    }
    for name, rows in parts.items():
        if args.only in (None, name):
            for title, *cells in rows:
                print(f"{title:<50}" + "".join(f"{cell:>14}" for cell in cells), flush=True)
            print()


if __name__ == "__main__":
    main()
