"""The names that the rest of the harness uses as `bridge.NAME`."""

from kernelgauge.bridge import versions  # isort: skip

from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from kernelgauge.bridge.launch_mode import cuda_is_faked
from kernelgauge.bridge.memory import unwritten
from kernelgauge.bridge.modes.as_tuned import as_tuned
from kernelgauge.bridge.modes.banding import Banding
from kernelgauge.bridge.modes.capturing import capturing
from kernelgauge.bridge.modes.contexts import (
    cuda_module,
    default_device,
    dry_run,
    emulate,
    exact_session,
    impersonate,
    session,
    stubbed,
)
from kernelgauge.bridge.modes.dry import DryLaunch, DryRun, Observer
from kernelgauge.bridge.modes.emulated import Emulation
from kernelgauge.bridge.modes.exact import ExactRunHooks
from kernelgauge.bridge.modes.second_gpu import on_second_fake_gpu
from kernelgauge.bridge.modes.sessions import Launch, Session
from kernelgauge.bridge.torch.guard_bands import Fill, GuardBands
from kernelgauge.bridge.triton.editing import JitSource, SourceEdit, jit_sources
from kernelgauge.bridge.triton.kernel_names import triton_kernel_names
from kernelgauge.bridge.tuning.cache import Cache, Decision
from kernelgauge.bridge.tuning.tuner import Pick, Tuning
from kernelgauge.model.findings import EngineKind
from kernelgauge.model.gpus import DEFAULT_GPU, GPUS, Gpu, find_gpu

COMPILE_ERRORS = (CompilationError, OutOfResources, PTXASError)

__all__ = [
    "COMPILE_ERRORS",
    "DEFAULT_GPU",
    "GPUS",
    "Banding",
    "Cache",
    "Decision",
    "DryLaunch",
    "DryRun",
    "Emulation",
    "EngineKind",
    "ExactRunHooks",
    "Fill",
    "Gpu",
    "GuardBands",
    "JitSource",
    "Launch",
    "Observer",
    "OutOfResources",
    "Pick",
    "Session",
    "SourceEdit",
    "Tuning",
    "as_tuned",
    "capturing",
    "cuda_is_faked",
    "cuda_module",
    "default_device",
    "dry_run",
    "emulate",
    "exact_session",
    "find_gpu",
    "impersonate",
    "jit_sources",
    "on_second_fake_gpu",
    "session",
    "stubbed",
    "triton_kernel_names",
    "unwritten",
    "versions",
]
