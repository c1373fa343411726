"""A stand-in for the compiled kernel that a Triton launch returns."""

import hashlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from kernelgauge.bridge.front_end import KernelCall
from kernelgauge.bridge.launch_mode import current
from kernelgauge.bridge.triton.assembly import LaunchCompiler
from kernelgauge.bridge.triton.binding import Specialization
from kernelgauge.model import gpus
from kernelgauge.model.errors import Unsupported

# Nothing is compiled to machine code, but host code divides by these to size a persistent grid.
_NOMINAL_REGISTERS = 64
_NOMINAL_SHARED = 1024


class CompiledStandIn:
    """What a launch or a warm-up returns. Libraries keep it, to launch without binding again."""

    n_regs = _NOMINAL_REGISTERS
    n_spills = 0
    n_max_threads = gpus.THREADS_PER_BLOCK
    function = module = packed_metadata = None

    def __init__(
        self,
        call: KernelCall,
        specialization: Specialization | None = None,
        compiler: LaunchCompiler | None = None,
    ) -> None:
        self.name = specialization.name if specialization else call.function.__name__
        self._compiler = compiler
        self._call_type, self._jitted = type(call), call.function
        parameters = call.function.arg_names
        self._options = {key: value for key, value in call.kwargs.items() if key not in parameters}
        self._specialization = specialization

    @property
    def metadata(self) -> SimpleNamespace:
        options = vars(self._specialization.options) if self._specialization else self._options
        return SimpleNamespace(**options, name=self.name, shared=_NOMINAL_SHARED)

    @property
    def hash(self) -> str:
        """The same for launches that would share compiled code."""
        code = self._specialization.lowered.text if self._specialization else ""
        return hashlib.sha256(f"{code}{self.metadata}".encode()).hexdigest()

    @property
    def asm(self) -> dict[str, str]:
        assembly = _Assembly(
            {"ttir": self._specialization.lowered.text} if self._specialization else {}
        )
        assembly.compiler = self._compiler
        return assembly

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *ignored: Any) -> None:
        pass

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch(*args: Any, stream: Any = None) -> None:
            call = self._call_type(self._jitted, grid, args, self._options, warmup=False)
            current().launch(call)

        return launch

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        # The stream, the function, two kinds of metadata and two hooks precede the arguments.
        self[x, y, z](*rest[6:])


class _Assembly(dict[str, str]):
    compiler: LaunchCompiler | None = None

    def __missing__(self, stage: str) -> str:
        stages = ("ttgir", "amdgcn" if current().gpu.is_amd else "ptx")
        if self.compiler is not None and stage in stages:
            return self.compiler.assembly()[stages.index(stage)]
        current().fail(Unsupported(f"an emulated kernel has no {stage}"))
