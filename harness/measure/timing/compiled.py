"""Detect a call in which `torch.compile` has silently fallen back to eager code."""

import sys
from types import FrameType
from typing import Final

from kernelgauge.bridge.torch.dispatch.tracing import dynamo_is_loaded, untraced
from kernelgauge.measure.timing.clock import TimedCall

NO_GRAPH: Final = "torch.compile captured no graph, so this is eager code"


def compiles_nothing(trial: TimedCall) -> bool:
    """Whether it calls a function that `torch.compile` wrapped, and that runs no graph."""
    if not dynamo_is_loaded():
        return False
    codes = set()

    @untraced
    def watch(frame: FrameType, event: str, _: object) -> None:
        codes.add(frame.f_code)

    trial.prepare()
    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        trial.run()
    finally:
        sys.setprofile(before)
    # Dynamo rewrites a function's bytecode to call each graph through a global of this name.
    runs_graph = any(name.startswith("__compiled_fn") for code in codes for name in code.co_names)
    return not runs_graph and any(code.co_name == "compile_wrapper" for code in codes)
