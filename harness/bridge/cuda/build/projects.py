"""Find the `setup.py` whose `CUDAExtension` an import asks for, and read its recipes.

The script runs with `setup` replaced, so nothing is built or installed, and nothing is remembered
between processes that an edit could make stale.
"""

import contextlib
import io
import os
import re
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

from kernelgauge.bridge.cuda.build.extension import Recipe
from kernelgauge.bridge.cuda.build.tools import read_text
from kernelgauge.bridge.torch.fake_cuda.patching import Patches
from kernelgauge.model.errors import Unsupported, describe
from kernelgauge.model.places import users_line

_COMPUTED_NAME: Final = re.compile(r"""CUDAExtension\((?!\s*(name\s*=\s*)?f?["'])""")


def is_cuda_extension(extension: Any) -> bool:
    return "cudart" in extension.libraries or any(
        str(source).endswith(".cu") for source in extension.sources
    )


def recipe_of(extension: Any, folder: Path) -> Recipe:
    """`extension` is an `Extension` of setuptools, and `folder` holds its `setup.py`."""
    given = extension.extra_compile_args
    if not isinstance(given, dict):
        given = {"cxx": given, "nvcc": given}
    macros = [
        f"-D{name}" if value is None else f"-D{name}={value}"
        for name, value in extension.define_macros
    ]
    macros += [f"-U{name}" for name in extension.undef_macros]
    link_flags = list(map(str, extension.extra_objects))
    link_flags += [f"-L{path}" for path in extension.library_dirs]
    link_flags += [f"-Wl,-rpath,{path}" for path in extension.runtime_library_dirs]
    link_flags += [f"-l{library}" for library in extension.libraries]
    return Recipe(
        extension.name.rpartition(".")[2],
        [folder / source for source in extension.sources],
        folder,
        [(folder / path).resolve() for path in extension.include_dirs],
        # Python's own flags, which setuptools gives to the C++ compiler alone, turn `assert` off.
        ["-DNDEBUG", *macros, *given.get("cxx", ())],
        [*macros, *given.get("nvcc", ())],
        [*link_flags, *extension.extra_link_args],
    )


@contextlib.contextmanager
def _as_if_run_by_hand(script: Path, setup: Any) -> Iterator[None]:
    import setuptools
    from setuptools import distutils

    replaced = [(setuptools, "setup", setup), (distutils.core, "setup", setup)]
    replaced += [(sys, "argv", [script.name, "build_ext"])]
    replaced += [(sys, "path", [str(script.parent), *sys.path])]
    patches, environment = Patches(replaced), dict(os.environ)
    patches.switch(True)
    try:
        with contextlib.chdir(script.parent), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        patches.switch(False)
        os.environ.clear()
        os.environ.update(environment)


def _recipes_in(script: Path) -> dict[str, Recipe]:
    recipes = {}

    def setup(ext_modules: Any = None, ext_package: str | None = None, **others: Any) -> None:
        for extension in filter(is_cuda_extension, ext_modules or ()):
            name = f"{ext_package}.{extension.name}" if ext_package else extension.name
            recipes[name] = recipe_of(extension, script.parent)

    with _as_if_run_by_hand(script, setup):
        runpy.run_path(str(script), run_name="__main__")
    return recipes


def _scripts_above(folders: Sequence[str]) -> list[Path]:
    starts = [Path(folder).absolute() for folder in folders]
    above = dict.fromkeys(folder for start in starts for folder in (start, *start.parents))
    return [folder / "setup.py" for folder in above if os.access(folder / "setup.py", os.R_OK)]


class Projects:
    """The `setup.py` files that this process has read."""

    def __init__(self) -> None:
        self._read: dict[Path, dict[str, Recipe] | Unsupported] = {}
        self.built: dict[str, Recipe] = {}  # by a `setup.py` that the user's own code ran

    def _recipes(self, script: Path) -> dict[str, Recipe] | Unsupported:
        if script not in self._read:
            self._read[script] = {}  # The script's own imports come back here.
            try:
                self._read[script] = _recipes_in(script)
            except Unsupported as refusal:
                self._read[script] = refusal
            except (Exception, SystemExit) as error:
                self._read[script] = Unsupported(f"{script} could not be read: {describe(error)}")
        return self._read[script]

    def recipe_for(self, name: str, package_path: Sequence[str], is_missing: bool) -> Recipe | None:
        """Look above the module's package, the importing file, the current folder and `sys.path`.

        A script is run only if its text may give an extension that name.
        """
        if name in self.built:
            return self.built[name]
        importer = users_line(skips_generated=True)
        importers_folder = [str(Path(importer.file).parent)] if importer else []
        word = rf"\b{re.escape(name.rpartition('.')[2])}\b"
        for script in _scripts_above([*package_path, *importers_folder, ".", *sys.path]):
            text = read_text(script)
            names_it = re.search(rf"CUDAExtension\([^,]*{word}", text)
            if names_it or (_COMPUTED_NAME.search(text) and re.search(word, text)):
                recipes = self._recipes(script)
                if not isinstance(recipes, Unsupported):
                    if name in recipes:
                        return recipes[name]
                elif is_missing and names_it:
                    raise recipes
        return None
