"""Every use of a private interface of Triton or torch."""

from kernelgauge.bridge import versions  # isort: skip

from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from kernelgauge.bridge.autotune import Tuning
from kernelgauge.bridge.contexts import dry_run, emulate, impersonate, session, stubbed, ttir_text
from kernelgauge.bridge.dry import DryLaunch, DryRun, Observer
from kernelgauge.bridge.gpus import DEFAULT_GPU, GPUS, Gpu, find_gpu
from kernelgauge.bridge.memory import unwritten
from kernelgauge.bridge.mixed import DispatchMode
from kernelgauge.bridge.sessions import Launch, Session

COMPILE_ERRORS = (CompilationError, OutOfResources, PTXASError)

__all__ = [
    "COMPILE_ERRORS",
    "DEFAULT_GPU",
    "GPUS",
    "DispatchMode",
    "DryLaunch",
    "DryRun",
    "Gpu",
    "Launch",
    "Observer",
    "Session",
    "Tuning",
    "dry_run",
    "emulate",
    "find_gpu",
    "impersonate",
    "session",
    "stubbed",
    "ttir_text",
    "unwritten",
    "versions",
]
