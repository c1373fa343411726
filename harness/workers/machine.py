"""Describe this machine and its software, for run files and for choosing the nodes of a fleet."""

import os
import platform
from pathlib import Path

import torch
import triton

import kernelgauge
from kernelgauge.reports.store.schema import MachineRecord


def _cpu_model() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def describe_machine() -> MachineRecord:
    return MachineRecord(
        cpu=_cpu_model(),
        cores=len(os.sched_getaffinity(0)),
        host=platform.node(),
        system=f"{platform.system()} {platform.release()}",
    )


def installed_versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "kernelgauge": kernelgauge.__version__,
    }
