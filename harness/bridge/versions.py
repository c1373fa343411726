"""The versions of Triton whose private interfaces the bridge knows."""

import re

import triton

from kernelgauge.model.errors import UsageError

OLDEST, NEWEST = (3, 6), (3, 9)


def require_known_triton() -> None:
    version = triton.__version__
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if numbers is None or not OLDEST <= tuple(map(int, numbers.groups())) <= NEWEST:
        oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
        raise UsageError(
            f"Triton {version} is installed, and this kernelgauge works with Triton {oldest} to "
            f"{newest}: install one of those, or a kernelgauge that knows this one"
        )


# The packages that use Triton import this first, before any name that an unknown one may lack.
require_known_triton()
