"""Count a compiled kernel's machine instructions by source line, inside loops and outside them.

A survey says how often each line runs. Together they estimate the instructions of a launch.
"""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from typing import Any

from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from triton import knobs

from kernelgauge.bridge.targets import CodeProfile
from kernelgauge.bridge.triton.aot_binary import cubin_of
from kernelgauge.bridge.triton.ir_text import pipeline_depths
from kernelgauge.model.places import is_users_file


@dataclass(frozen=True)
class Dialect:
    """Patterns for the lines of one assembly language."""

    instruction: str  # its groups are the predicate, the opcode and the operands
    branch: str  # of an opcode
    unconditional: str  # of an opcode that never falls through, unless it has a predicate
    access: str  # of an opcode that loads from global memory or stores to it


SASS = Dialect(
    instruction=r"\s+/\*[0-9a-f]+\*/\s+(@\S+ )?\s*(\S+)(.*);",
    branch=r"BRA",
    unconditional=r"(BRA|EXIT)$",
    access=r"LDG(?!DEPBAR)|STG",
)
PTX = Dialect(
    instruction=r"\s+(@\S+ )?\s*([a-z][\w.:]*)(.*);",
    branch=r"bra",
    unconditional=r"bra|ret",
    access=r"(ld|st|cp\.async\.c[ag])\.\S*global",
)
AMDGCN = Dialect(
    instruction=r"\t()([a-z]+_\w+)([^;]*)",
    branch=r"s_c?branch",
    unconditional=r"s_branch|s_endpgm",
    access=r"(global|buffer|flat)_(load|store)",
)

_LABEL = re.compile(r"([.$][\w.$]+):")
_TARGET = re.compile(r"[.$]L[\w.$]+")
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"(?:\s+"([^"]*)")?', re.MULTILINE)
_LOCATION = re.compile(r'\s*(?:\.loc\s+(\d+)\s+|//## File "(.*)", line )(\d+)')
_PADDING = ("NOP", "s_nop", "s_code_end")


@dataclass(frozen=True)
class MachineInstruction:
    line: int  # the latest line of the user's before it, since Triton's library is inlined
    loop: int | None  # tells one outermost loop from another
    is_access: bool


def _disassemble(cubin: str) -> str:
    command = [knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read_instructions(assembly: str, dialect: Dialect) -> list[MachineInstruction]:
    files = {
        number: f"{folder}/{name}" if name else folder
        for number, folder, name in _FILE.findall(assembly)
    }
    lines: list[int] = []
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    branches: list[tuple[int, str]] = []
    edges: list[tuple[int, int]] = []
    line = 0
    for text in assembly.splitlines():
        if location := _LOCATION.match(text):
            file = location[2] or files.get(location[1], "")
            if int(location[3]) and is_users_file(file):
                line = int(location[3])
        elif label := _LABEL.match(text):
            labels[label[1]] = len(lines)
        elif found := re.match(dialect.instruction, text):
            predicate, opcode, operands = found.groups()
            if opcode in _PADDING:
                continue
            at = len(lines)
            lines.append(line)
            opcodes.append(opcode)
            if re.match(dialect.branch, opcode):
                branches += [(at, target) for target in _TARGET.findall(operands)]
            # SASS also puts a branch's condition among its operands.
            if predicate or "," in operands or not re.match(dialect.unconditional, opcode):
                edges.append((at, at + 1))
    edges += [(at, labels[target]) for at, target in branches if target in labels]
    loops = _loops(edges, len(lines))
    return [
        MachineInstruction(line, loop, re.match(dialect.access, opcode) is not None)
        for line, loop, opcode in zip(lines, loops, opcodes, strict=True)
    ]


def _loops(edges: list[tuple[int, int]], count: int) -> list[int | None]:
    """A loop is a set of instructions that can all reach each other.

    Backward branches alone would mislead, since ptxas moves waits and slow paths out of line.
    """
    starts, ends = [start for start, _ in edges], [end for _, end in edges]
    graph = coo_array(([1] * len(edges), (starts, ends)), shape=(count + 1, count + 1))
    components = connected_components(graph, connection="strong")[1][:count].tolist()
    sizes = Counter(components)
    return [component if sizes[component] > 1 else None for component in components]


def _looped_accesses(code: list[MachineInstruction]) -> Counter[int]:
    return Counter(item.line for item in code if item.is_access and item.loop is not None)


def _unrolling(
    code: list[MachineInstruction], before_ptxas: list[MachineInstruction]
) -> dict[int | None, int]:
    """How many trips each loop holds. ptxas unrolls short ones, and repeats their accesses."""
    now, before = _looped_accesses(code), _looped_accesses(before_ptxas)
    copies = {}
    for loop in {item.loop for item in code} - {None}:
        lines = {item.line for item in code if item.loop == loop and item.is_access} & set(before)
        ratio = sum(now[line] for line in lines) / max(sum(before[line] for line in lines), 1)
        copies[loop] = max(round(ratio), 1)
    return copies


def read_profile(compiled: Any) -> CodeProfile:
    metadata = compiled.metadata
    if "ptx" in compiled.asm:
        code = read_instructions(_disassemble(cubin_of(compiled)), SASS)
        copies = _unrolling(code, read_instructions(compiled.asm["ptx"], PTX))
    else:
        code, copies = read_instructions(compiled.asm["amdgcn"], AMDGCN), {}
    outside: dict[int, float] = {}
    inside: dict[int, float] = {}
    for item in code:
        counts = outside if item.loop is None else inside
        counts[item.line] = counts.get(item.line, 0) + 1 / copies.get(item.loop, 1)
    return CodeProfile(
        threads=metadata.num_warps * metadata.target.warp_size * metadata.num_ctas,
        outside_loops=list(outside.items()),
        inside_loops=list(inside.items()),
        pipelines=pipeline_depths(compiled.asm["ttgir"]),
        looped_accesses=_looped_accesses(code).total(),
    )
