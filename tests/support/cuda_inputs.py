"""The extension of tests/inputs/cuda, for tests in their own process."""

import sys
from pathlib import Path

import pytest

import kernelgauge as kg
from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
from kernelgauge.model.errors import Unsupported
from kernelgauge.model.findings import SourceLine

FOLDER = Path(__file__).resolve().parents[1] / "inputs" / "cuda"


def require_nvcc():
    try:
        find_toolkit()
    except Unsupported as error:
        pytest.skip(str(error))


def load_extension():
    require_nvcc()
    sys.path.append(str(FOLDER))
    try:
        from cuda_extension import extension
    finally:
        sys.path.remove(str(FOLDER))
    with kg.emulate():
        return extension()


def line_with(text, file="faults.cu"):
    lines = (FOLDER / file).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if text in line]
    return SourceLine(str(FOLDER / file), number)
