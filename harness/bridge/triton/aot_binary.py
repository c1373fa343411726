"""Read what a compiled kernel uses from its binary, its assembly and its IR."""

import re
import subprocess
from typing import Any

from triton import knobs

from kernelgauge.bridge.targets import MATRIX_INSTRUCTIONS, Resources, main_width
from kernelgauge.bridge.triton.ir_text import float64_lines

_WIDEST_BITS = 128  # of a thread's access; a bulk copy (TMA) counts as that

_PTX_ACCESS = re.compile(r"\b(ld|st)(?:\.\w+)*?\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_PTX_ASYNC_LOAD = re.compile(r"\bcp\.async\.c[ag]\.shared\.global[^;]*?\],\s*(0x[0-9a-f]+|\d+)")
_PTX_BULK = re.compile(r"\bcp\.(?:reduce\.)?async\.bulk\.tensor\.\dd\.(shared|global)")
_GCN_ACCESS = re.compile(
    r"^\s*(?:global|buffer|flat)_(load|store)_[su]?(byte|short|dword)(?:x(\d))?", re.MULTILINE
)
_GCN_BITS = {"byte": 8, "short": 16, "dword": 32}


def read_resources(compiled: Any) -> Resources:
    asm, metadata = compiled.asm, compiled.metadata
    if "ptx" in asm:
        text = asm["ptx"]
        registers, spills = _nvidia_usage(cubin_of(compiled), text)
        loads, stores = ptx_accesses(text)
    else:
        text = asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s*(\d+)", text)
        spills = _number(r"\.private_segment_fixed_size:\s*(\d+)", text)
        loads, stores = gcn_accesses(text)
    instruction, level = next((m for m in MATRIX_INSTRUCTIONS if m[0] in text), ("", 0))
    doubles = float64_lines(asm.get("ttir") or asm["ttgir"])  # Gluon has no TTIR.
    return Resources(
        registers=registers,
        spills=spills,
        shared_memory=metadata.shared,
        tensor_memory=getattr(metadata, "tmem_size", 0) or 0,
        threads=metadata.num_warps * metadata.target.warp_size,
        tensor_cores=level,
        matrix_instruction=instruction,
        load_bits=main_width(loads),
        store_bits=main_width(stores),
        float64=len(doubles),
        float64_line=next(filter(None, doubles), ""),
    )


def cubin_of(compiled: Any) -> str:
    return next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's output has nothing like {pattern}")
    return int(match[1])


def _nvidia_usage(cubin: str, ptx: str) -> tuple[int, int]:
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # libdevice's sine and cosine keep a small table on the stack, which is no spill.
    declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\];", ptx)))
    stack = _number(r"STACK:(\d+)", usage)
    return _number(r"REG:(\d+)", usage), max(0, stack - declared - -declared % 16)


def ptx_accesses(ptx: str) -> tuple[list[int], list[int]]:
    """The bits of each global load and of each global store."""
    bits: dict[str, list[int]] = {"ld": [], "st": []}
    for kind, lanes, width in _PTX_ACCESS.findall(ptx):
        bits[kind].append(int(lanes or 1) * int(width))
    bits["ld"] += [8 * int(size, 0) for size in _PTX_ASYNC_LOAD.findall(ptx)]
    for destination in _PTX_BULK.findall(ptx):
        # One instruction moves a whole tile, so it outweighs the scalar accesses around it.
        bits["ld" if destination == "shared" else "st"] += [_WIDEST_BITS] * 8
    return bits["ld"], bits["st"]


def gcn_accesses(assembly: str) -> tuple[list[int], list[int]]:
    bits: dict[str, list[int]] = {"load": [], "store": []}
    for kind, unit, count in _GCN_ACCESS.findall(assembly):
        bits[kind].append(_GCN_BITS[unit] * int(count or 1))
    return bits["load"], bits["store"]
