"""Find on this machine a source file that a bundle names. Nothing is imported to find it."""

import importlib.util
from pathlib import Path

from kernelgauge.workers import targets


def find_file(file: str, relative_file: str, module: str, bundle: Path) -> Path | None:
    """`file` is its path on the machine that wrote the bundle, and `module` its name there."""
    relative = Path(relative_file)
    places = [relative, Path(file), *(at / relative for at in bundle.absolute().parents)]
    package, *inner = module.split(".")
    spec = importlib.util.find_spec(package) if package.isidentifier() and inner else None
    if module.startswith(f"{targets.BUNDLED}."):
        spec, inner = importlib.util.find_spec(targets.BUNDLED), inner[1:]
    folders = spec.submodule_search_locations or () if spec else ()
    places += [Path(folder, *inner).with_suffix(".py") for folder in folders]
    for place in [*places, Path(relative.name), bundle.parent / relative.name]:
        if place.suffix == ".py" and place.is_file():
            return place.resolve()
    return None
