"""Make the checkout importable on a bare machine, and find out what that machine is."""

import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Final

ROOT: Final = Path(__file__).resolve().parents[2]
_BESIDE_THE_HARNESS: Final = ("reference", "kernels", "suites", "reports")
_OPTIONAL: Final = "liger_kernel"  # a baseline of the bundled ops
_PROBE_S: Final = 180
_PROBE: Final = """
import json, os, torch
found = {"torch": torch.__version__, "cuda": torch.version.cuda or "none"}
if torch.cuda.is_available():
    card = torch.cuda.get_device_properties(0)
    found |= {"card": card.name, "memory": f"{card.total_memory >> 20} MiB"}
print(json.dumps(found), flush=True)
os._exit(0)
"""


class MachineError(Exception):
    """Nothing can run on this machine. The message says what to change."""


def is_stand_in(card: str) -> bool:
    """Whether this is the name of the card that tests/card/run.py provides."""
    return "stand-in" in card.lower()


def code_digest() -> str:
    digest = hashlib.sha256()
    for folder in ("harness", *_BESIDE_THE_HARNESS, "benchmarks", "tests"):
        for source in sorted((ROOT / folder).rglob("*.py")):
            digest.update(bytes(source.relative_to(ROOT)) + b"\0" + source.read_bytes())
    return digest.hexdigest()[:10]


def _answer_of(*command: str) -> str:
    """Empty if the program is missing or fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        return done.stdout.strip().partition("\n")[0]
    return ""


def commit() -> str:
    return _answer_of("git", "-C", str(ROOT), "describe", "--always", "--dirty")


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def describe(device: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The card and the versions. A process of its own asks, so that this one holds no context."""
    found = {"python": platform.python_version(), "cores": str(len(os.sched_getaffinity(0)))}
    found |= {"torch": _version("torch"), "triton": _version("triton")}
    if device == "cpu":
        return found
    try:
        command = [sys.executable, "-c", _PROBE]
        probe = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_PROBE_S
        )
    except subprocess.TimeoutExpired:
        raise MachineError(f"torch did not find the GPU within {_PROBE_S} s") from None
    if probe.returncode:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise MachineError(f"torch cannot be used: {reason or probe.returncode}")
    found |= json.loads(probe.stdout.splitlines()[-1])
    if "card" not in found:
        raise MachineError("torch finds no GPU. --device cpu runs the stages that need none")
    driver = _answer_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return found | {"driver": driver or "unknown"}


def _install_wheels(requirements: list[str], wheels: Path, site: Path) -> None:
    names = [re.split(r"[^\w.-]", requirement)[0] for requirement in requirements]
    if any(wheels.glob(f"{_OPTIONAL}-*.whl")):
        names.append(_OPTIONAL)
    if not (missing := [name for name in names if not _version(name)]):
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    pip += ["--disable-pip-version-check", "--target", str(site), "--find-links", str(wheels)]
    if subprocess.run([*pip, *missing], capture_output=True).returncode:
        python = ".".join(platform.python_version_tuple()[:2])
        raise MachineError(
            f"this machine lacks {', '.join(missing)}, and pip could not install that from "
            f"{wheels}. Where there is a network, run: pip download --no-deps --only-binary :all: "
            f"--python-version {python} -d wheels {' '.join(missing)}"
        )


def _torch_has_bytecode() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.cached and Path(spec.cached).exists())


def install(site: Path, wheels: Path) -> dict[str, str]:
    """Lay the package out in `site` as links, and return the environment that uses it.

    A build would need a recent setuptools, which a rented machine may lack.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    _install_wheels(project["dependencies"], wheels, site)
    package, programs = site / "kernelgauge", site / "bin"
    record = site / f"kernelgauge-{project['version']}.dist-info"
    for folder in (package, programs, record):
        folder.mkdir(parents=True, exist_ok=True)
    for source in [*(ROOT / "harness").iterdir(), *(ROOT / name for name in _BESIDE_THE_HARNESS)]:
        if source.name != "__pycache__":
            (package / source.name).symlink_to(source)
    (site / "first_run").symlink_to(Path(__file__).resolve().parent)
    fields = f"Metadata-Version: 2.1\nName: kernelgauge\nVersion: {project['version']}\n"
    (record / "METADATA").write_text(fields)
    plugin = project["entry-points"]["pytest11"]["kernelgauge"]
    (record / "entry_points.txt").write_text(f"[pytest11]\nkernelgauge = {plugin}\n")
    launcher = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m kernelgauge "$@"\n'
    (programs / "kernelgauge").write_text(launcher)
    (programs / "kernelgauge").chmod(0o755)

    environment = dict(os.environ)
    for variable, folder in (("PYTHONPATH", site), ("PATH", programs)):
        environment[variable] = os.pathsep.join(filter(None, [str(folder), os.getenv(variable)]))
    # Pieces run side by side, so none may start a thread or a compiler for each core.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        environment[variable] = "1"
    if not _torch_has_bytecode():  # Each of the many imports of torch would compile it anew.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment["PYTHONPYCACHEPREFIX"] = str(site / "bytecode")
    return environment
