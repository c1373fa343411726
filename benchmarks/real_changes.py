"""Measure the gate with no GPU on real speed-ups of other libraries' kernels, and on their reverts.

python benchmarks/real_changes.py FOLDER [--only NAME]... [--prepare]

`changes/changes.toml` lists the changes. A speed-up should exit 0, and its revert 1. The releases
go into FOLDER/releases (3 GB of downloads), and the runs, logs and reports into FOLDER/runs. What
is already there is kept, so delete FOLDER/runs to measure another version of kernelgauge.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from dataclasses import dataclass
from pathlib import Path

DECLARATIONS = Path(__file__).resolve().parent / "changes"


@dataclass(frozen=True)
class Change:
    name: str
    library: str
    before: str
    after: str
    link: str
    card: str
    arch: str
    shape: str
    before_us: float
    after_us: float
    ops: str
    triton: str | None = None
    note: str = ""


def fetch(library: str, version: str, folder: Path) -> Path:
    """Unpack a release's wheel, without its dependencies, and return the folder to import from."""
    release = folder / "releases" / f"{library}-{version}"
    if release.exists():
        return release
    release.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=release.parent) as scratch:
        unpacked = Path(scratch, "unpacked")
        if library == "triton":
            pip("install", "--no-compile", "--target", unpacked, f"{library}=={version}")
        else:
            # Most of a library's wheel is compiled code, which its Triton kernels do not need.
            pip("download", "--dest", scratch, f"{library}=={version}")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                sources = [name for name in wheel.namelist() if name.endswith((".py", ".json"))]
                wheel.extractall(unpacked, sources)
        unpacked.rename(release)
    return release


def pip(*arguments: object) -> None:
    command = [
        sys.executable,
        "-m",
        "pip",
        *map(str, arguments),
        "--no-deps",
        "--only-binary=:all:",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"pip could not fetch {arguments[-1]}:\n{done.stderr}")


def kernelgauge(*arguments: object, log: Path, paths: tuple[Path, ...] = ()) -> int:
    """Run a command beside its log, where no project's policy applies, and return its exit code."""
    search = [*map(str, paths), *filter(None, [os.environ.get("PYTHONPATH")])]
    with log.open("w") as output:
        return subprocess.run(
            [sys.executable, "-m", "kernelgauge", *map(str, arguments)],
            cwd=log.parent,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(search)},
            stdout=output,
            stderr=subprocess.STDOUT,
        ).returncode


def bench(change: Change, version: str, folder: Path) -> Path:
    """The run file of one side. A run with no compiled figures would prove nothing, so it stops."""
    run = folder / "runs" / change.name / f"{version}.json"
    if run.exists():
        return run
    paths = (fetch(change.library, version, folder),)
    if change.triton:
        paths += (fetch("triton", change.triton, folder),)
    run.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted `bench` still writes its file, so the run gets its name only when it is whole.
    partial, log = run.with_suffix(".partial.json"), run.with_suffix(".log")
    partial.unlink(missing_ok=True)
    options = ["-j1", "--processes", 1, "--device", "cpu", "--arch", change.arch, "--out", partial]
    code = kernelgauge("bench", DECLARATIONS / change.ops, *options, log=log, paths=paths)
    print(f"{change.name} {version}: bench exits {code}", file=sys.stderr, flush=True)
    costs = json.loads(partial.read_text()).get("costs", []) if partial.exists() else []
    if not any(cost.get("target") == change.arch for cost in costs):
        sys.exit(f"{change.name} has no costs for {change.arch} at {version}: see {log}")
    return partial.rename(run)


def compare(base: Path, new: Path, name: str) -> tuple[int, str]:
    """The exit code of `compare`, and the cause of the first regression, if there is one."""
    report = base.with_name(name)
    code = kernelgauge("compare", base, new, "--out", report, log=report.with_suffix(".log"))
    if code != 1:
        return code, ""
    return code, first_cause(json.loads((report / "report.json").read_text()))


def first_cause(report: dict) -> str:
    """The reason of the worst series. A report that fails on a finding has only its headline."""
    for series in report["series"]:
        if series["verdict"] == "regressed":
            return f"{series['metric']}: {series['reason']}"
    return report["headline"]


def main() -> None:
    table = tomllib.loads((DECLARATIONS / "changes.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the releases and the runs")
    parser.add_argument("--only", action="append", choices=table, metavar="NAME", help="one change")
    parser.add_argument("--prepare", action="store_true", help="fetch and bench; compare nothing")
    options = parser.parse_args()
    folder = options.folder.resolve()
    changes = [Change(name, **table[name]) for name in options.only or table]
    runs = {
        change: (bench(change, change.before, folder), bench(change, change.after, folder))
        for change in changes
    }
    if options.prepare:
        return

    passed = caught = 0
    print("| Change | Authors' speed-up | Speed-up exits | Revert exits | First cause |")
    print("|---|---|---|---|---|")
    for change, (before, after) in runs.items():
        code, alarm = compare(before, after, "speed-up")
        revert_code, cause = compare(after, before, "revert")
        passed += code == 0
        caught += revert_code == 1
        sides = {"speed-up": alarm, "revert": cause}
        causes = "; ".join(f"{side}: {text}" for side, text in sides.items() if text)
        gain = change.before_us / change.after_us
        print(f"| {change.name} | {gain:.2f}x | {code} | {revert_code} | {causes} |", flush=True)
    print(f"\nOf {len(runs)} changes, {passed} speed-ups pass and {caught} reverts are caught.")


if __name__ == "__main__":
    main()
