"""Where the user's code lies: what another machine needs in order to import the same ops."""

import os
import sys
import sysconfig
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Final

# Set on a fleet's node. Below this folder, shipped files have the paths that they had at home.
MIRROR: Final = "KERNELGAUGE_MIRROR"


@dataclass(frozen=True)
class Sources:
    folders: tuple[Path, ...] = ()
    modules: frozenset[Path] = frozenset()  # the files that were imported
    import_path: tuple[Path, ...] = ()


def as_at_home(text: str) -> str:
    return text.replace(os.environ[MIRROR], "") if MIRROR in os.environ else text


@cache
def _is_installed(root: Path) -> bool:
    """Whether a folder is Python's own, or one that pip installs into."""
    if root == Path(sysconfig.get_path("stdlib")).resolve() or root.name == "site-packages":
        return True
    return root in (Path(entry).resolve() for entry in sys.path) and any(root.glob("*.dist-info"))


@cache
def is_installed(file: str) -> bool:
    """Whether a file came with Python or with a package, and is not the user's own."""
    return any(map(_is_installed, Path(file).resolve().parents))


def loaded_sources(own_roots: Collection[Path]) -> Sources:
    """Call this once the ops are imported. `own_roots` go on the path wherever they are loaded."""
    folders, modules, import_path = set(), set(), set()
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if name.startswith(("kernelgauge.", "__")) or name == "kernelgauge":
            continue
        if not (isinstance(file, str) and Path(file).is_absolute() and Path(file).is_file()):
            continue
        if is_installed(file):
            continue
        path = Path(file).resolve()
        depth = min(name.count(".") + (path.stem == "__init__"), len(path.parents) - 1)
        modules.add(path)
        folders.add(path.parents[max(depth - 1, 0)])  # its package, or a lone file's neighbours
        import_path.add(path.parents[depth])
    here = Path.cwd()
    if here not in (Path.home(), *Path.home().parents):
        folders |= {here for path in modules if path.is_relative_to(here)}
    outermost = (folder for folder in folders if folders.isdisjoint(folder.parents))
    return Sources(
        tuple(sorted(outermost)), frozenset(modules), tuple(sorted(import_path - set(own_roots)))
    )
