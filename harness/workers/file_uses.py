"""Which files the project's code uses: what `--changed` and `--watch` both need to know."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Final

from kernelgauge.model.places import is_harness

CACHES: Final = frozenset({"__pycache__", ".kernelgauge", ".hypothesis", ".pytest_cache", ".git"})
# What these read on the project's behalf is its code, which is compared as code, or their caches.
_TOOLS: Final = (
    *("triton.", "torch._dynamo.", "torch._inductor."),
    *("importlib.metadata.", "inspect.", "linecache."),
)
# These parts of the harness pass on a call of the project's, such as one of `torch.load`.
_RELAYS: Final = (
    f"{__name__}.",
    "kernelgauge.bridge.torch.fake_cuda.",
    "kernelgauge.bridge.cuda.build.hooks.",
)
STARTS_A_PROCESS: Final = frozenset(
    {"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.spawn", "os.fork"}
)
_PROSE: Final = {".md", ".rst", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".ipynb"}
_ABOUT_THE_PROJECT: Final = {"LICENSE", "NOTICE", "AUTHORS", "CODEOWNERS", "README", ".gitignore"}


def is_data(path: Path) -> bool:
    """A file that is neither Python nor prose may be a setting, a version, native code or data."""
    is_prose = path.suffix.lower() in _PROSE or path.stem in _ABOUT_THE_PROJECT
    return path.suffix != ".py" and not is_prose


def on_each_test(note: Callable[[Any], None]) -> None:
    """Show `note` each path that this process tests for. Python raises no audit event for that."""

    def replace(name: str) -> None:
        real = getattr(os, name)

        @functools.wraps(real)
        def watched(path: Any, *args: Any, **kwargs: Any) -> Any:
            note(path)
            return real(path, *args, **kwargs)

        setattr(os, name, watched)
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if real in able:
                able.add(watched)

    for name in ("stat", "lstat", "access"):
        replace(name)


def is_for_the_project(frame: FrameType | None, owns: Callable[[FrameType], bool]) -> bool:
    """Whether the nearest caller that is no mere library is the project."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if owns(frame):
            return True
        is_import = frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        in_harness = is_harness(module) and not f"{module}.".startswith(_RELAYS)
        if is_import or in_harness or f"{module}.".startswith(_TOOLS):
            return False
        frame = frame.f_back
    return True  # a thread that runs only a library's code, such as a pool's with `read_text`
