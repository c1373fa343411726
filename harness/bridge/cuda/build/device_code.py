"""Compile a `.cu` file to two objects: one with its host code, and one with its PTX.

Each is kept under a key of its own. An edit to the body of a kernel, or of a function that only
the device runs, leaves the key of the host code alone, which saves most of the build.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from kernelgauge.bridge.cuda.build.flags import DEFAULT_ARCHITECTURE, register_limit
from kernelgauge.bridge.cuda.build.libdevice import renamed_library
from kernelgauge.bridge.cuda.build.nvcc_steps import nvcc_steps
from kernelgauge.bridge.cuda.build.preprocessed import Definition, joined, without_bodies
from kernelgauge.bridge.cuda.build.records import Refusal
from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
from kernelgauge.bridge.cuda.build.tools import CompileFailure, read_text, run, write_text
from kernelgauge.bridge.cuda.build.trimming import for_the_device
from kernelgauge.bridge.cuda.build.unit import Reader, code_alone, without_places
from kernelgauge.engines.core.native import (
    cache_folder,
    compiler_identity,
    digest_of,
    find_compiler,
    made_once,
)

_STUBS: Final = "unit.cudafe1.stub.c"
_HOPPER: Final = "90a"
# Any use of the macro but those that give the same answer for sm80 as for every later card.
_DEPENDS_ON_THE_CARD: Final = re.compile(
    r"__CUDA_ARCH(?!__[ \t]*(\)|$|&&|\|\||/|(>=|<)\s*([1-7]\d\d|800)\b))"
    r"|NV_(PROVIDES|IS_EXACTLY)_SM",
    re.MULTILINE,
)
_MAY_NEED_HOPPER: Final = re.compile(
    r"(?i)cluster|wgmma|tma\b|bulk|sm_?90|compute_90|hopper|__CUDA_ARCH|architecture|fence_proxy"
)
_EXTERN_VARIABLE: Final = re.compile(
    r"extern declaration of the entity (.*) is treated as a static"
)
# nvcc tells ptxas of `--maxrregcount`, which holds for the kernels that have no launch bounds.
_UNBOUNDED_KERNEL: Final = re.compile(r"(\.entry [^(]+\([^)]*\)\s*)\{")
_FILE_OF_PTX: Final = re.compile(r'^(\s*\.file\s+\d+\s+)"(.*)"', re.MULTILINE)

# nvcc would put the fatbin into the host code. Here the host code only names it.
_FATBIN_DECLARATION: Final = """
#include "fatbinary_section.h"
extern "C" const unsigned long long {symbol}[];
static const __fatBinC_Wrapper_t __fatDeviceText
    __attribute__((aligned(8), section(".nvFatBinSegment"))) = {{FATBINC_MAGIC, 1, {symbol}, 0}};
"""
_FATBIN_DEFINITION: Final = """
.section .nv_fatbin, "a"
.balign 8
.globl {symbol}
.hidden {symbol}
{symbol}: .incbin "unit.fatbin"
.section .note.GNU-stack, "", %progbits
"""


def _is_for_the_device_alone(function: Definition) -> bool:
    """The host may depend on the body of a function that is constexpr or has a deduced type."""
    if re.search(r"\(\(host\)\)|\b(constexpr|consteval|auto)\b", function.head):
        return False
    return re.search(r"\(\((global|device)\)\)", function.head) is not None


class _CudaBuild:
    """The build of one unit for one architecture, in a folder of its own."""

    def __init__(self, reader: Reader, architecture: str, folder: Path) -> None:
        self._reader, self._folder = reader, folder
        self._steps = nvcc_steps(reader.unit, architecture, folder)
        self._objects = cache_folder("cuda", "objects")
        # This goes into the names of static kernels and of unnamed namespaces.
        digest = digest_of(reader.unit.name)
        self._module = f"_{digest[:8]}_7_unit_cu_{digest[8:16]}"
        self._symbol = f"kernelgauge_fatbin{self._module}"
        (folder / "unit.module_id").write_text(self._module)
        toolchain = [find_toolkit().identity, compiler_identity(*find_compiler())]
        flags = [flag for flag in reader.unit.flags if not flag.startswith(("-D", "-U"))]
        self._settings = [*toolchain, architecture, self._module, *flags]
        self._device_text = reader.preprocess(self._steps.preprocess_for_device, folder)

    def _run(self, command: Sequence[str]) -> str:
        return run(command, self._folder, self._steps.environment)

    def _ptx_and_stubs(self) -> tuple[str, str]:
        sections, unit = self._device_text, self._reader.unit
        files = list(dict.fromkeys(section.file for section in sections))

        def compile_text(text: str) -> None:
            write_text(self._folder / "unit.cpp1.ii", text)
            if variable := _EXTERN_VARIABLE.search(self._run(self._steps.make_ptx)):
                raise Refusal(f"the device variable {variable[1]} is shared between source files")

        def make(draft: Path) -> None:
            as_text = functools.partial(for_the_device, torch_include=unit.torch_include)
            self._reader.compile(sections, compile_text, as_text)
            made = [read_text(self._folder / name) for name in ("unit.ptx", _STUBS)]
            draft.write_text(json.dumps([*made, files]))

        # The key has line numbers and no paths, so a copy of the project elsewhere has it too.
        numbers = {file: number for number, file in enumerate(files)}
        text = "".join(f"{numbers[s.file]} {s.marker.split()[1]}{s.text}" for s in sections)
        key = digest_of(*self._settings, renamed_library().name, without_places(text))
        ptx, stubs, files_then = json.loads(
            made_once(self._objects / f"{key}.json", make).read_text()
        )
        moved = dict(zip(files_then, files, strict=True))
        return _FILE_OF_PTX.sub(lambda at: f'{at[1]}"{moved.get(at[2], at[2])}"', ptx), stubs

    def _ptx_object(self, ptx: str) -> Path:
        def make(draft: Path) -> None:
            write_text(self._folder / "unit.ptx", ptx)
            self._run(self._steps.make_fatbin)
            (self._folder / "fatbin.s").write_text(_FATBIN_DEFINITION.format(symbol=self._symbol))
            self._run([*find_compiler(), "-c", "fatbin.s", "-o", str(draft)])

        return made_once(self._objects / f"{digest_of(*self._settings, ptx)}.o", make)

    def _host_object(self, stubs: str) -> Path:
        sections = self._reader.preprocess(self._steps.preprocess_for_host, self._folder)

        def compile_text(text: str) -> None:
            write_text(self._folder / "unit.cpp4.ii", text)
            self._run(self._steps.make_host_code)
            write_text(self._folder / _STUBS, stubs)
            declaration = _FATBIN_DECLARATION.format(symbol=self._symbol)
            (self._folder / "unit.fatbin.c").write_text(declaration)
            self._run(self._steps.compile_host_code)

        def make(draft: Path) -> None:
            self._reader.compile(sections, compile_text)
            draft.write_bytes((self._folder / "unit.o").read_bytes())

        pieces = [re.sub(r"\b__T\d+\b", "", stubs)]  # nvcc numbers its temporaries.
        for is_users, part in itertools.groupby(sections, lambda s: self._reader.is_users(s.file)):
            text = joined(part)
            pieces.append(without_bodies(text, _is_for_the_device_alone) if is_users else text)
        key = digest_of(*self._settings, code_alone("".join(pieces)))
        return made_once(self._objects / f"{key}.o", make)

    def objects(self) -> list[Path]:
        ptx, stubs = self._ptx_and_stubs()
        if limit := register_limit(self._reader.unit.flags):
            ptx = _UNBOUNDED_KERNEL.sub(rf"\1.maxnreg {limit}\n{{", ptx)
        return [self._host_object(stubs), self._ptx_object(ptx)]

    def device_code_compiles(self) -> bool:
        with contextlib.suppress(CompileFailure):
            return bool(self._ptx_and_stubs())
        return False


def _depends_on_the_card(reader: Reader) -> bool:
    files = [Path(file) for file in reader.files if reader.is_users(file)]
    return any(_DEPENDS_ON_THE_CARD.search(read_text(file)) for file in files if file.is_file())


def compile_cuda(reader: Reader, folder: Path) -> list[Path]:
    """Build for sm80, unless the user builds for newer cards alone and the code can tell.

    For sm80 such code may compile to a kernel that does nothing, or to one that no user runs. For
    its own card it is what the user runs, and the engine names any instruction that it lacks.
    """
    newer = reader.unit.newer_architecture
    try:
        build = _CudaBuild(reader, DEFAULT_ARCHITECTURE, folder)
        if newer is None or not _depends_on_the_card(reader):
            return build.objects()
    except CompileFailure as failure:
        if newer is None:
            first_error = str(failure).partition("\n")[0]
            complaint = first_error.partition("error")[2]
            if _MAY_NEED_HOPPER.search(complaint):
                if _CudaBuild(reader, _HOPPER, folder).device_code_compiles():
                    raise Refusal(f"it needs a newer card than sm80: {first_error}") from None
            raise
    return _CudaBuild(reader, newer, folder).objects()
