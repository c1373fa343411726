"""A launch of CUDA C++, as the compiled costs take it."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.bridge.cuda import ptxas
from kernelgauge.bridge.targets import (
    MATRIX_INSTRUCTIONS,
    Build,
    CodeProfile,
    Resources,
    TargetKernel,
    main_width,
)
from kernelgauge.engines.ptx import PtxKernel
from kernelgauge.engines.ptx.dry.code_facts import CodeFacts
from kernelgauge.model.gpus import Gpu

_REGISTERS_PER_BLOCK: Final = 1 << 16
_REGISTER_GRANULE: Final = 8  # for each thread of a warp


@dataclass(frozen=True)
class CudaTargetKernel(TargetKernel):
    kernel: PtxKernel
    threads: int  # of a block
    dynamic_shared_bytes: int
    gpu: Gpu

    @property
    def key(self) -> str:
        return f"{self.kernel.function.name} {self.threads} {self.dynamic_shared_bytes}"

    def _architecture(self) -> str | None:
        """None if the PTX is for later cards, or for one kind of card alone."""
        target = self.kernel.module.target
        capability = int(re.sub(r"\D", "", target))
        if capability == self.gpu.capability:
            return target
        is_portable = target == f"sm_{capability}"
        return self.gpu.arch if is_portable and capability < self.gpu.capability else None

    def build(self) -> Build:
        kernel, arch = self.kernel, self._architecture()
        left_out = f"{kernel.name} has no registers or spills for {self.gpu.arch}"
        if arch is None:
            return Build(None, remark=f"{left_out}: it is built for {kernel.module.target}")
        if not ptxas.knows_architecture(arch):
            return Build(None, remark=f"{left_out}: this version of ptxas does not know the card")
        facts = CodeFacts(kernel)
        use = ptxas.register_use(kernel.module_text, kernel.function.name, arch)
        matrix = ((name, level) for name, level in MATRIX_INSTRUCTIONS if facts.uses(name))
        instruction, level = next(matrix, ("", 0))
        doubles = facts.float64_lines
        first_double = next(filter(None, doubles), None)
        resources = Resources(
            registers=use.registers,
            spills=use.spilled_bytes + facts.local_array_bytes,
            shared_memory=kernel.static_shared_bytes + self.dynamic_shared_bytes,
            tensor_memory=0,
            threads=self.threads,
            tensor_cores=level,
            matrix_instruction=instruction,
            load_bits=main_width(facts.load_bits),
            store_bits=main_width(facts.store_bits),
            float64=len(doubles),
            float64_line=f"{Path(first_double.file).name}:{first_double.line}"
            if first_double
            else "",
        )
        return self._fitted(
            resources, is_as_built=arch == kernel.module.target and not facts.calls_libdevice
        )

    def _fitted(self, resources: Resources, *, is_as_built: bool) -> Build:
        """Unless the user's own build gives ptxas the same code, its count may differ by a few."""
        need, limit = resources.shared_memory, self.gpu.shared_per_block
        if need > limit:
            problem = f"does not fit: it needs {need:,} bytes of shared memory, of {limit:,}"
            return Build(resources, problem)
        warps = math.ceil(self.threads / self.gpu.warp_size)
        granules = math.ceil(resources.registers / _REGISTER_GRANULE)
        need = granules * _REGISTER_GRANULE * warps * self.gpu.warp_size
        if need <= _REGISTERS_PER_BLOCK:
            return Build(resources)
        lack = (
            f"its {self.threads:,} threads need {need:,} registers, of {_REGISTERS_PER_BLOCK:,}. "
            "Give it __launch_bounds__"
        )
        if is_as_built:
            return Build(resources, f"does not fit: {lack}")
        return Build(
            resources, remark=f"on {self.gpu.arch}, {self.kernel.name} may not fit: {lack}"
        )

    def profile(self) -> CodeProfile:
        """The survey itself counts the instructions."""
        facts = CodeFacts(self.kernel)
        accesses = len(facts.looped_accesses)
        return CodeProfile(self.threads, [], [], facts.pipelines, accesses, "no cp.async")
