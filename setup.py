"""Map the five source folders into one package. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = {
    "kernelgauge": "harness",
    "kernelgauge.reference": "reference",
    "kernelgauge.kernels": "kernels",
    "kernelgauge.suites": "suites",
    "kernelgauge.reports": "reports",
}

# Discovered, because a written list silently drops a new sub-package from the wheel.
nested = [f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)]

setup(package_dir=FOLDERS, packages=[*FOLDERS, *nested])
