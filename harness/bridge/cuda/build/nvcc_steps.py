"""Ask nvcc for the commands that it would run, so that each can be run, fed or skipped alone."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from kernelgauge.bridge.cuda.build.libdevice import renamed_library
from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
from kernelgauge.bridge.cuda.build.tools import run
from kernelgauge.bridge.cuda.build.unit import Unit
from kernelgauge.engines.core.native import find_compiler
from kernelgauge.model.errors import Unsupported


@dataclass(frozen=True)
class NvccSteps:
    """The commands work in one folder, on files whose names begin with `unit`."""

    environment: dict[str, str]
    preprocess_for_device: list[str]  # with no `-o`
    preprocess_for_host: list[str]
    make_ptx: list[str]  # from unit.cpp1.ii, to unit.ptx and the stubs that launch its kernels
    make_fatbin: list[str]  # from unit.ptx, to unit.fatbin
    make_host_code: list[str]  # from unit.cpp4.ii, to C++ with no device code
    compile_host_code: list[str]  # to unit.o


def _only(commands: list[list[str]], program: str = "", flag: str = "") -> list[str]:
    found = [words for words in commands if Path(words[0]).name == program or flag in words]
    if len(found) != 1:
        version = ".".join(map(str, find_toolkit().version))
        raise Unsupported(f"kernelgauge does not know the steps of nvcc {version} with these flags")
    return found[0]


def nvcc_steps(unit: Unit, architecture: str, folder: Path) -> NvccSteps:
    toolkit = find_toolkit()
    command = [str(toolkit.nvcc), *unit.flags, "--dryrun", "--keep", "--keep-dir=."]
    if not any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in unit.flags):
        command += ["-ccbin", find_compiler()[-1]]
    command += [f"-gencode=arch=compute_{architecture},code=compute_{architecture}"]
    command += ["-lineinfo", "--no-compress", "-allow-unsupported-compiler", "-c", "unit.cu"]
    plan = run([*command, "-o", "unit.o"], folder)
    environment = dict(re.findall(r"^#\$ (\w+)=(.*)", plan, re.MULTILINE))
    commands = []
    for line in re.findall(r"^#\$ (?!\w+=)(.*)", plan, re.MULTILINE):
        # The build names the module itself, so that either pass can run without the other.
        words = [word for word in shlex.split(line) if word != "--gen_module_id_file"]
        commands.append(
            [words[0].replace("$CICC_PATH", environment.get("CICC_PATH", "")), *words[1:]]
        )

    def preprocessor(output: str) -> list[str]:
        words = _only([words for words in commands if "-E" in words], flag=f"./{output}")
        # With no `..` in them, the paths of the toolkit's headers show that they are installed.
        own = [word for word in words[:-3] if not word.startswith(f"-I{toolkit.nvcc.parent}/..")]
        return [own[0], *unit.preprocessor_flags, *own[1:], str(unit.source)]

    return NvccSteps(
        environment,
        preprocessor("unit.cpp1.ii"),
        preprocessor("unit.cpp4.ii"),
        [*_only(commands, "cicc"), "-nvvmir-library", str(renamed_library())],
        _only(commands, "fatbinary"),
        _only(commands, "cudafe++"),
        [*_only(commands, flag="-c"), "-w"],
    )
