"""Stay out of `torch.compile`'s way without importing Dynamo, which takes seconds."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])


def dynamo_is_loaded() -> bool:
    """Whether Dynamo has been imported. That takes seconds, so the harness waits for others to."""
    return hasattr(sys.modules.get("torch._dynamo"), "reset")


def untraced(function: F) -> F:
    """Keep `torch.compile` out of a function and all that it calls, without importing Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
