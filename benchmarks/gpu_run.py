"""Everything that needs a GPU, from a bare checkout, with no tox and no network.

    python benchmarks/gpu_run.py [STAGE...] [--ops NAME...] [--out DIR] [--wheels DIR]

The machine needs torch, Triton, pip and setuptools. The package is installed in a temporary
folder, with any other dependency that is missing taken from `--wheels`. To gather those first:

    pip download --no-deps --only-binary :all: --python-version 3.12 -d wheels msgspec

Each stage is stopped at `--limit` and keeps what it has by then; `--ops` splits a long one.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("harness", "reference", "kernels", "suites", "reports")
METADATA = ("pyproject.toml", "setup.py", "README.md", "LICENSE")
GRACE_S = 20  # after an interrupt, `check` and `bench` write what they have
LINES_SHOWN = 25


def stages(out: Path, ops: list[str], device: str) -> dict[str, list[object]]:
    """The arguments of `python`, by stage."""
    tool, where = ["-m", "kernelgauge"], ["--device", device]
    suffix = "".join(f"-{op}" for op in ops)
    check = ["--json", out / f"check{suffix}.json", "--bundles", out / "bundles"]
    bench = ["--arch", "none", "--processes", 3, "--out", out / f"run{suffix}.json"]
    scripts = sorted((ROOT / "benchmarks").glob("kernel_*.py"))
    return {
        "tests": ["-m", "pytest", "-m", "gpu", "-q", f"--junitxml={out / 'gpu-tests.xml'}"],
        "suites": [*tool, "check", *ops, *where, *check],
        "bench": [*tool, "bench", *ops, *where, *bench],
        "do_bench": [ROOT / "benchmarks" / "bench_do_bench.py", *ops],
        **{script.stem: [script, *ops] for script in scripts},
    }


def missing_dependencies() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    missing = []
    for requirement in project["dependencies"]:
        name = re.split(r"[^\w.-]", requirement)[0]
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            missing.append(name)
    return missing


def install(scratch: Path, wheels: Path) -> Path:
    """From a copy, so that the build leaves nothing in the checkout."""
    source, site = scratch / "source", scratch / "site"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder)
    for file in METADATA:
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"]
    pip += ["--disable-pip-version-check", "--target", str(site)]
    missing = missing_dependencies()
    if missing and subprocess.run([*pip, "--find-links", wheels, *missing]).returncode:
        sys.exit(f"put wheels of {', '.join(missing)} in {wheels}: see --help")
    if subprocess.run([*pip, "--no-build-isolation", source]).returncode:
        sys.exit("kernelgauge could not be built: that takes setuptools 77 or newer")
    return site


def run(arguments: list[object], site: Path, log: Path, limit_s: float) -> str:
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    with log.open("w") as stream:
        process = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": path},
            stdout=stream,
            stderr=subprocess.STDOUT,
        )
        try:
            return f"exit {process.wait(limit_s)}"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            return "stopped at the limit"
        finally:
            process.kill()


def main() -> int:
    names = list(stages(Path(), [], ""))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(names)}")
    parser.add_argument("--ops", nargs="+", default=[], metavar="NAME", help="only these ops")
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-results"), help="for logs and results"
    )
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    parser.add_argument("--limit", type=float, default=540, help="seconds for each stage")
    parser.add_argument("--device", default="cuda", help="cpu tries this script with no GPU")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(names):
        parser.error(f"no stage is named {', '.join(sorted(unknown))}")
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if options.device == "cuda" and subprocess.run(probe).returncode:
        parser.error("torch finds no GPU")

    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        site = install(Path(scratch), options.wheels)
        for name in options.stages or names:
            log, start = out / f"{'-'.join([name, *options.ops])}.log", time.monotonic()
            outcome = run(stages(out, options.ops, options.device)[name], site, log, options.limit)
            results[name] = outcome, time.monotonic() - start
            tail = log.read_text(errors="replace").splitlines()[-LINES_SHOWN:]
            print(f"== {name} (in full: {log})", *tail, sep="\n", flush=True)
    for name, (outcome, seconds) in results.items():
        print(f"{name:16} {seconds:5.0f} s  {outcome}")
    return int(any(outcome != "exit 0" for outcome, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
