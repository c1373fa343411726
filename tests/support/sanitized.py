"""Run pytest, given its arguments, with the product's C++ built for AddressSanitizer."""

import os
import subprocess
import sys

from kernelgauge.engines.core.native import find_compiler

# The compilers that the tests start are not to be watched. pytest must leave the real stderr
# alone, since a report is written there as the process ends.
PYTEST = """
import os, sys, pytest
del os.environ["LD_PRELOAD"]
sys.exit(pytest.main(["--capture=sys", *sys.argv[1:]]))
"""


def library(name):
    return subprocess.check_output(
        [*find_compiler(), f"-print-file-name={name}"], text=True
    ).strip()


if __name__ == "__main__":
    environment = os.environ | {
        "KERNELGAUGE_CXXFLAGS": "-O1 -g1 -fsanitize=address -fno-omit-frame-pointer",
        # Python is no C++ program, and the sanitizer must find the function that throws at once.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    os.execve(sys.executable, [sys.executable, "-c", PYTEST, *sys.argv[1:]], environment)
