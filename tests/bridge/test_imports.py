import subprocess
import sys

import pytest

from kernelgauge import bridge

_IMPORT_THE_JUDGE_AND_THE_REPORTS = """
import importlib, pkgutil, sys
for name in ("kernelgauge.judge", "kernelgauge.reports"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)
print(*sys.modules)
"""


def test_the_judge_and_the_reports_load_no_triton():
    command = [sys.executable, "-P", "-c", _IMPORT_THE_JUDGE_AND_THE_REPORTS]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "kernelgauge.judge.oracle.mode" in loaded
    assert not {"triton", "kernelgauge.bridge.triton"} & set(loaded)


def test_a_name_that_the_bridge_lacks_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no_such_mode"):
        _ = bridge.no_such_mode
