"""One source file of an extension, and what is read from its preprocessed text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from kernelgauge.bridge.cuda.build.preprocessed import Section, joined, sections_of
from kernelgauge.bridge.cuda.build.tools import CompileFailure, read_text, run
from kernelgauge.bridge.cuda.build.trimming import trimmed

# Torch's checks pass their file and line to an exception, whose text in Python shows neither.
_PLACE_OF_A_CHECK: Final = re.compile(
    r'(__func__,\s*"[^"\n]*"|"[^"\n]*",\s*__func__),\s*static_cast<uint32_t>\(\s*\d+\s*\)'
)
_SLIP: Final = re.compile(
    r"(?P<file>.*?)[(:]\d+.*error.*: (expected (a )?['\"]|identifier \"(?P<undefined>\w+)\" is"
    r"|'(?P<undeclared>\w+)' was not declared)"
)
_COMPILERS_OWN: Final = ("/usr/include/", "/usr/lib/gcc/", "/usr/lib/llvm", "<")


@dataclass(frozen=True)
class Unit:
    source: Path
    name: str  # tells it from the extension's other sources, wherever the project lies
    flags: tuple[str, ...]  # for nvcc or for the C++ compiler, with no folder of headers
    include_folders: tuple[Path, ...]  # the user's
    installed_folders: tuple[Path, ...]  # torch's first, then those of CUDA and Python
    newer_architecture: str | None = None  # see `flags.newer_architecture`
    is_inline: bool = False  # its file holds the text that `load_inline` was given

    @property
    def is_cuda(self) -> bool:
        return self.source.suffix in (".cu", ".cuh")

    @property
    def torch_include(self) -> str:
        return f"{self.installed_folders[0]}/"

    @property
    def preprocessor_flags(self) -> list[str]:
        flags = [f"-I{folder}" for folder in self.include_folders]
        flags += [f"-isystem{folder}" for folder in self.installed_folders]
        if self.is_inline:  # Its folder changes with every edit, and `__FILE__` should not.
            flags.append(f"-fmacro-prefix-map={self.source.parent}/=")
        return flags


class Reader:
    """Preprocesses a unit, and notes every file that goes into it."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.files: set[str] = set()
        self.is_complete = False  # whether the last run of the preprocessor got to the end
        self._installed = (*(f"{folder}/" for folder in unit.installed_folders), *_COMPILERS_OWN)

    def is_users(self, file: str) -> bool:
        return not file.startswith(self._installed)

    def preprocess(self, command: Sequence[str], folder: Path) -> list[Section]:
        self.is_complete = False
        run([*command, "-o", "preprocessed"], folder)
        self.is_complete = True
        sections = sections_of(read_text(folder / "preprocessed"))
        self.files.update(section.file for section in sections if section.file.startswith("/"))
        return sections

    def compile(
        self,
        sections: Sequence[Section],
        step: Callable[[str], None],
        as_text: Callable[[Sequence[Section]], str] = joined,
    ) -> None:
        """Give `step` the trimmed text, and the whole one if trimming may have made it fail."""
        users = "".join(section.text for section in sections if self.is_users(section.file))
        if any(section.file.startswith(self.unit.torch_include) for section in sections):
            try:
                return step(as_text(trimmed(sections, self.unit.torch_include, users)))
            except CompileFailure as failure:
                if self._is_plainly_the_users(failure, sections):
                    raise
        step(joined(sections))

    def _is_plainly_the_users(self, failure: CompileFailure, sections: Sequence[Section]) -> bool:
        """Whether the first error is one of syntax, or a name that no installed header knows."""
        slip = _SLIP.match(str(failure))
        if slip is None or not self.is_users(slip["file"]):
            return False
        name = slip["undefined"] or slip["undeclared"]
        installed = (section.text for section in sections if not self.is_users(section.file))
        return name is None or not any(name in text for text in installed)


def without_places(text: str) -> str:
    """The text for a key that should not change when the code merely moves."""
    return _PLACE_OF_A_CHECK.sub("", text)


def code_alone(text: str) -> str:
    """The text for the key of an object, which holds no line numbers."""
    return re.sub(r"\n\s*(?=\n)", "", without_places(re.sub(r"\n# \d+.*", "", text)))
