"""Send builds of CUDA extensions to the emulator's own build, for as long as CUDA is faked.

`load` and `load_inline` look up the functions that are replaced here at each call, so it does not
matter when or how the user imported them. An extension with no CUDA in it is left to torch.
"""

import functools
import inspect
import itertools
import logging
import shlex
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Final, Protocol, TypeVar

import torch

from kernelgauge.bridge.cuda.build.extension import Recipe, build_extension
from kernelgauge.bridge.cuda.build.flags import DEFAULT_ARCHITECTURE
from kernelgauge.bridge.cuda.build.loading import ProjectLoader, UnbuiltModule, opened
from kernelgauge.bridge.cuda.build.projects import Projects, is_cuda_extension, recipe_of
from kernelgauge.bridge.cuda.build.toolkit import find_toolkit
from kernelgauge.bridge.cuda.build.tools import CompileFailure, write_text
from kernelgauge.bridge.launch_mode import STACK
from kernelgauge.bridge.torch.fake_cuda.patching import Patch, Patches, restated
from kernelgauge.engines.core.native import cache_folder, digest_of, made_once
from kernelgauge.model.errors import Unsupported

T = TypeVar("T")

_CPP_EXTENSION: Final = "torch.utils.cpp_extension"
_INLINE_SOURCES: Final = ("main.cpp", "cuda.cu")


class StandInRuntime(Protocol):
    def libraries(self) -> Sequence[Path]:
        """Build and load the stand-ins for CUDA's libraries."""

    def load(self, library: Path, load: Callable[[], T]) -> T:
        """Call `load`, which opens an extension's library and returns its module or its path."""


def _words(flags: Sequence[str] | None) -> list[str]:
    """Torch hands the flags of `load` to a shell."""
    return shlex.split(" ".join(flags or ()))


def _kept_in_cache(name: str, text: str) -> Path:
    def write(folder: Path) -> None:
        folder.mkdir()
        write_text(folder / name, text)

    return made_once(cache_folder("cuda", "inline") / digest_of(name, text), write) / name


class _InlineSources(threading.local):
    """What `load_inline` has asked to write, which stays out of the real build's folder."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}


def _toolkit_patches(module: Any) -> list[Patch]:
    """Build scripts ask where CUDA is, and some insist that torch was built with that version."""
    try:
        toolkit = find_toolkit()
    except Unsupported:
        # Then to ask for one of CUDA's folders raises the error that says what to install.
        return [
            (module, "_join_cuda_home", lambda *parts: str(find_toolkit().root.joinpath(*parts)))
        ]
    version = "{}.{}".format(*toolkit.version)
    return [(module, "CUDA_HOME", str(toolkit.root)), *restated(torch.version, "cuda", version)]


def _is_true_of_the_fake_gpu(record: logging.LogRecord) -> bool:
    """A torch that was built for CUDA warns of the missing card, in every worker."""
    return not record.getMessage().startswith("No CUDA runtime is found")


def _architecture_flags(cflags: Any = None) -> list[str]:
    return [f"-gencode=arch=compute_{DEFAULT_ARCHITECTURE},code=sm_{DEFAULT_ARCHITECTURE}"]


class BuildHooks(MetaPathFinder):
    """Switch this on after the fake GPU, whose version of CUDA it restates."""

    def __init__(self, runtime: StandInRuntime) -> None:
        self._runtime = runtime
        self._patches: Patches | None = None
        self._inline = _InlineSources()
        self._projects = Projects()
        self._loaded: dict[tuple[Path, bool], Any] = {}

    def switch(self, on: bool) -> None:
        if on and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not on and self in (sys.meta_path or ()):  # It is None while Python shuts down.
            sys.meta_path.remove(self)
        module = sys.modules.get(_CPP_EXTENSION)
        if on and self._patches is None and hasattr(module, "_is_cuda_file"):  # its last lines
            self._patches = Patches([*self._build_patches(module), *_toolkit_patches(module)])
        if self._patches is not None:
            self._patches.switch(on)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if name == _CPP_EXTENSION and spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                logger = logging.getLogger(_CPP_EXTENSION)
                logger.addFilter(_is_true_of_the_fake_gpu)
                try:
                    execute(module)
                finally:
                    logger.removeFilter(_is_true_of_the_fake_gpu)
                self.switch(self in sys.meta_path)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
            return spec
        is_missing = spec is None or spec.origin is None
        is_compiled = spec is not None and isinstance(spec.loader, ExtensionFileLoader)
        if (is_missing or is_compiled) and name.partition(".")[0] not in sys.stdlib_module_names:
            try:
                recipe = self._projects.recipe_for(name, list(path or ()), is_missing)
            except Unsupported as refusal:
                unbuilt = UnbuiltModule(name, refusal)
                return ModuleSpec(name, ProjectLoader(lambda: unbuilt))
            if recipe is not None:
                return ModuleSpec(name, ProjectLoader(functools.partial(self._load, recipe, True)))
        return None

    def _build_patches(self, module: Any) -> list[Patch]:
        # Some versions of torch import setuptools when the public name of this class is read.
        command = getattr(module, "_BUILD_EXTENSION_CLASS", None) or module.BuildExtension
        real_write, real_compile = module._maybe_write, module._jit_compile
        real_build = command.build_extensions

        def write(path: str, text: str) -> None:
            if Path(path).name in _INLINE_SOURCES:
                self._inline.texts[path] = text
            else:
                real_write(path, text)

        def compile_and_load(*args: Any, **kwargs: Any) -> Any:
            texts, self._inline.texts = self._inline.texts, {}
            request = inspect.signature(real_compile).bind(*args, **kwargs).arguments
            if request["with_cuda"] or any(map(module._is_cuda_file, request["sources"])):
                return self._load_request(request, texts)
            for path, text in texts.items():
                real_write(path, text)
            return real_compile(*args, **kwargs)

        def build_extensions(build: Any) -> None:
            for extension in filter(is_cuda_extension, build.extensions):
                recipe = recipe_of(extension, Path.cwd())
                build_extension(recipe, self._runtime.libraries())
                self._projects.built[build.get_ext_fullname(extension.name)] = recipe
            build.extensions = list(itertools.filterfalse(is_cuda_extension, build.extensions))
            real_build(build)

        return [
            (module, "_maybe_write", write),
            (module, "_jit_compile", compile_and_load),
            (module, "_get_cuda_arch_flags", _architecture_flags),
            (command, "build_extensions", build_extensions),
        ]

    def _load_request(self, request: dict[str, Any], texts: dict[str, str]) -> Any:
        if request["is_standalone"]:
            raise Unsupported("a CUDA program that runs on its own cannot be emulated")
        sources = [
            _kept_in_cache(Path(path).name, texts[path]) if path in texts else Path(path).absolute()
            for path in request["sources"]
        ]
        folder = Path(request["build_directory"]).absolute()
        folders = [Path(path.strip()).resolve() for path in request["extra_include_paths"] or ()]
        # Inline sources would have lain in the build's folder, beside any header that is put there.
        if texts and any(file.suffix in (".h", ".hpp", ".cuh") for file in folder.glob("*")):
            folders.insert(0, folder)
        recipe = Recipe(
            request["name"],
            sources,
            folder,
            folders,
            _words(request["extra_cflags"]),
            _words(request["extra_cuda_cflags"]),
            _words(request["extra_ldflags"]),
            is_inline=bool(texts),
        )
        return self._load(recipe, request["is_python_module"])

    def _load(self, recipe: Recipe, is_python_module: bool) -> Any:
        try:
            library = build_extension(recipe, self._runtime.libraries())
            if (library, is_python_module) not in self._loaded:
                self._loaded[library, is_python_module] = self._runtime.load(
                    library, functools.partial(opened, recipe.name, library, is_python_module)
                )
            return self._loaded[library, is_python_module]
        except (CompileFailure, Unsupported) as error:
            if is_python_module and isinstance(error, Unsupported):
                return UnbuiltModule(recipe.name, error)
            if STACK:
                STACK[-1].note_failed_build(str(error))
            raise
