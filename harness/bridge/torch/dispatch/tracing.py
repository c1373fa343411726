"""Stay out of `torch.compile`'s way without importing Dynamo, which takes seconds."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])


def dynamo_is_loaded() -> bool:
    """Whether Dynamo has been imported. That takes seconds, so the harness waits for others to."""
    return hasattr(sys.modules.get("torch._dynamo"), "reset")


@contextlib.contextmanager
def without_recompile_limit() -> Iterator[None]:
    """Lift Dynamo's limit. A search's many shapes would pass it, and then run eagerly."""
    if not dynamo_is_loaded():
        yield
        return
    limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    with sys.modules["torch._dynamo"].config.patch(limits):
        yield


def is_under_compile() -> bool:
    """Whether a function that `torch.compile` wrapped is on the stack."""
    frame = sys._getframe() if dynamo_is_loaded() else None
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def untraced(function: F) -> F:
    """Keep `torch.compile` out of a function and all that it calls, without importing Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
