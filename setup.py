"""Map the five source folders into one package. The metadata is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import find_namespace_packages, setup

BESIDE_THE_HARNESS = ("reference", "kernels", "suites", "reports")
FOLDERS = {"kernelgauge": "harness"} | {f"kernelgauge.{name}": name for name in BESIDE_THE_HARNESS}


def link_into(root: Path) -> None:
    """Lay the package out as symlinks to the source folders.

    setuptools serves mapped folders through an import hook, which editors, mypy and the import
    linter cannot follow. A single root folder goes on `sys.path`, where they all find it.
    """
    shutil.rmtree(root, ignore_errors=True)
    package = root / "kernelgauge"
    package.mkdir(parents=True)
    for source in (*Path("harness").iterdir(), *map(Path, BESIDE_THE_HARNESS)):
        if source.name != "__pycache__":
            (package / source.name).symlink_to(Path("../..", source))


if "editable_wheel" in sys.argv:
    link_into(Path(".editable"))
    setup(package_dir={"": ".editable"}, packages=["kernelgauge"])
else:
    # Discovered, because a written list silently drops a new sub-package from the wheel.
    nested = [
        f"{name}.{sub}" for name, at in FOLDERS.items() for sub in find_namespace_packages(at)
    ]
    shutil.rmtree("build/lib", ignore_errors=True)  # or files that were removed stay in the wheel
    setup(package_dir=FOLDERS, packages=[*FOLDERS, *nested])
