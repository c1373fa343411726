"""Compile a C++ source of an extension. It is not optimised: the time goes into its kernels."""

from pathlib import Path

from kernelgauge.bridge.cuda.build.preprocessed import joined
from kernelgauge.bridge.cuda.build.tools import run, write_text
from kernelgauge.bridge.cuda.build.unit import Reader, code_alone
from kernelgauge.engines.core.native import (
    cache_folder,
    compiler_identity,
    digest_of,
    find_compiler,
    made_once,
)


def compile_cpp(reader: Reader, folder: Path) -> list[Path]:
    unit, compiler = reader.unit, find_compiler()
    language = "c" if unit.source.suffix == ".c" else "c++"
    flags = [flag for flag in unit.flags if language == "c++" or not flag.startswith("-std=c++")]
    preprocess = [*compiler, *flags, *unit.preprocessor_flags, "-E", "-x", language]
    sections = reader.preprocess([*preprocess, str(unit.source)], folder)
    flags = [flag for flag in flags if not flag.startswith(("-D", "-U"))]
    preprocessed = folder / ("unit.i" if language == "c" else "unit.ii")

    def make(draft: Path) -> None:
        def compile_text(text: str) -> None:
            write_text(preprocessed, text)
            run([*compiler, *flags, "-w", "-c", preprocessed, "-o", draft], folder)

        reader.compile(sections, compile_text)

    key = digest_of(compiler_identity(*compiler), *flags, code_alone(joined(sections)))
    return [made_once(cache_folder("cuda", "objects") / f"{key}.o", make)]
