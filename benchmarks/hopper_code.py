"""How the matrix kernels' main loops compile for sm_90, read from their machine code."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton import knobs

from kernelgauge import bridge
from kernelgauge.bridge.triton import aot
from kernelgauge.bridge.triton.binding import target_of
from kernelgauge.measure.costs.plan import DryRunPlan
from kernelgauge.measure.costs.trace import Tracer
from kernelgauge.model.gpus import GPUS

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(.*?);", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*\b0x([0-9a-f]+)")


@dataclass(frozen=True)
class MainLoop:
    kernel: str
    instructions: int  # of a trip that takes no rare branch, such as to a tile's epilogue
    products: int  # HGMMA, or QGMMA for fp8
    tma: bool


def _machine_code(kernel: aot.BoundKernel) -> dict[int, str]:
    compiled = triton.compile(kernel.source, target_of(kernel.target), kernel.options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {int(at, 16): code for at, code in _INSTRUCTION.findall(text)}


def main_loop(name: str, code: dict[int, str]) -> MainLoop | None:
    """The first loop with a matrix instruction."""
    jumps = {at: int(to[1], 16) for at, text in code.items() if (to := _BRANCH.search(text))}

    def between(start: int, end: int) -> dict[int, str]:
        return {at: text for at, text in code.items() if start <= at <= end}

    def count(word: str, part: dict[int, str]) -> int:
        return sum(word in text for text in part.values())

    loops = (between(to, at) for at, to in jumps.items() if to < at)
    body = next((loop for loop in loops if count("GMMA.", loop)), None)
    if body is None:
        return None
    tma = bool(count("UTMALDG", body))
    trip = dict(body)
    for at, to in jumps.items():
        skipped = between(at + 1, to - 1) if at in body and to in body else {}
        if not any(count(word, skipped) for word in ("GMMA.", "UTMALDG", "LDGSTS")):
            trip = {at: text for at, text in trip.items() if at not in skipped}
    return MainLoop(name, len(trip), count("GMMA.", trip), tma)


def main_loops(plan: DryRunPlan) -> list[MainLoop]:
    """Of each distinct launch that has one, with the config that the plan picks."""
    kernels: dict[str, tuple[str, aot.BoundKernel]] = {}

    def on_launch(phase: str, launch: bridge.DryLaunch) -> None:
        if launch.configs:  # only the matrix kernels are autotuned
            arguments = launch.call.function, launch.call.args, launch.call.kwargs
            kernel = aot.specialize(*arguments, GPUS[plan.gpu])
            kernels[kernel.key] = launch.name, kernel

    plan.guessing(lambda guessed: Tracer(guessed, on_launch).trace())
    found = (main_loop(name, _machine_code(kernel)) for name, kernel in kernels.values())
    return [loop for loop in found if loop]
