"""Open an extension's library, or stand in for a module that the emulator cannot have."""

import importlib.util
import re
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from kernelgauge.bridge.cuda.build.linking import is_of_a_gpu_library
from kernelgauge.bridge.launch_mode import STACK
from kernelgauge.model.errors import Unsupported


def _imported(name: str, library: Path) -> ModuleType:
    # pybind11 keeps one module for each full name, and two extensions may have the same name.
    spec = importlib.util.spec_from_file_location(f"kernelgauge_{library.stem}.{name}", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__name__ = name
    return module


def opened(name: str, library: Path, is_python_module: bool) -> ModuleType | str:
    """What torch's `load` returns: the module, or the path of a library of operators."""
    try:
        if is_python_module:
            return _imported(name, library)
        torch.ops.load_library(library)
        return str(library)
    except (ImportError, OSError) as error:
        missing = re.search(r"undefined symbol: (\w+)", f"{error} {error.__cause__}")
        if missing and is_of_a_gpu_library(missing[1]):
            raise Unsupported(f"{name} uses {missing[1]}, which the emulator lacks") from None
        raise


class UnbuiltModule(ModuleType):
    """Its importer goes on, so only the ops that call one of its functions are unchecked."""

    def __init__(self, name: str, refusal: Unsupported) -> None:
        super().__init__(name)
        self._refusal = refusal

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> NoReturn:
            refusal = Unsupported(self._refusal.message)
            if STACK:  # The op is unchecked even if it catches the error, and falls back to torch.
                STACK[-1].fail(refusal)
            raise refusal

        return call


class ProjectLoader(Loader):
    """Builds a module of a `setup.py` once it is imported, and not if it is only looked for."""

    def __init__(self, load: Callable[[], ModuleType]) -> None:
        self._load = load

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._load()

    def exec_module(self, module: ModuleType) -> None:
        """The module is complete once it is loaded."""
