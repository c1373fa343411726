"""Install each part of the card when the module that it serves is imported, and not before."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# Each part has the functions `before_import` and `after_import`, or one of them.
_PARTS = {
    "torch": "stand_in_card.torch_core",
    "torch.cuda": "stand_in_card.torch_cuda",
    "triton": "stand_in_card.triton_launch",
}


class CardFinder:
    def find_spec(
        self, name: str, path: list[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PARTS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_with_part(module: ModuleType) -> None:
            part = import_module(_PARTS[name])
            if hasattr(part, "before_import"):
                part.before_import(module)
            execute(module)
            if hasattr(part, "after_import"):
                part.after_import(module)

        spec.loader.exec_module = execute_with_part
        return spec


sys.meta_path.insert(0, CardFinder())
