"""Tell the project's code from that of the harness and of other libraries."""

import importlib.util
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FrameType, FunctionType, ModuleType

from kernelgauge.engines.core.native import cache_folder
from kernelgauge.model.places import is_harness
from kernelgauge.workers.checkout import Checkout


class Ownership:
    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self.is_ours = cache(self._is_ours)
        self.unknown_to_git = cache(self._unknown_to_git)

    def _is_ours(self, file: str | None, module: str) -> bool:
        """Whether the change could be in it, or could be called from it by name."""
        if not file or file.startswith("<frozen") or is_harness(module):
            return False
        path = Path(file)
        if path.suffix == ".so" and path.is_relative_to(cache_folder("cuda")):
            return False  # An extension counts by the files that it is built from.
        installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if installed or path.is_relative_to(sysconfig.get_path("stdlib")):
            return self.checkout.repository.origin_of(file, module) is not None
        return True

    def owns(self, module: ModuleType) -> bool:
        names = vars(module)
        file = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
        return self.is_ours(file, str(names.get("__name__")))

    def owns_class(self, kind: type) -> bool:
        home = sys.modules.get(kind.__module__)
        return home is None or self.owns(home)

    def owns_function(self, function: FunctionType) -> bool:
        return self.is_ours(
            function.__code__.co_filename, str(function.__globals__.get("__name__"))
        )

    def owns_frame(self, frame: FrameType) -> bool:
        file, scope = frame.f_code.co_filename, frame.f_globals
        if file.startswith("<"):  # generated code, such as a dataclass's methods
            file = scope.get("__file__", "")
        return self.is_ours(file, str(scope.get("__name__")))

    def would_own(self, name: str) -> bool:
        """Whether the module of this name is the project's. It need not have been imported."""
        top = ".".join(name.split(".")[: 2 if name.startswith("kernelgauge.") else 1])
        spec = None if top in sys.modules else importlib.util.find_spec(top)
        if spec is None:
            return top in sys.modules and self.owns(sys.modules[top])
        return self.is_ours(
            spec.origin or next(iter(spec.submodule_search_locations or ()), None), top
        )

    def _unknown_to_git(self, file: str, module: str) -> Path | None:
        """Its path from the root, if it lies in the user's tree and no commit can have had it."""
        repository, real = self.checkout.repository, Path(file).resolve()
        if real.is_relative_to(self.checkout.folder) or not real.is_relative_to(repository.root):
            return None
        path = real.relative_to(repository.root)
        if not real.is_file() or path in repository.tracked or repository.origin_of(file, module):
            return None
        return path
