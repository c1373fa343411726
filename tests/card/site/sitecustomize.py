"""Python runs this at start-up, since run.py puts its folder on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, so this one runs the next."""
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in later if entry != here])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if "STAND_IN_CARD_LIBRARY" in os.environ:
    import stand_in_card.import_hook  # noqa: F401

_run_the_hidden_sitecustomize()
