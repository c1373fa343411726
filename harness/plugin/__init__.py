"""The pytest plugin. Loaded in every project, so nothing slow is imported until it is needed."""

from importlib.util import find_spec

pytest_plugins = [
    f"{__name__}.{name}"
    for name in ("collect", "emulate", "benchmark")
    if find_spec(f"{__name__}.{name}")
]
