"""Tell the launches by which torch implements its own operators from those of the op under test.

On a card, torch 2.13 runs `bmm` as a Triton kernel when K is 1, and block-sparse products likewise.
"""

import sys
import traceback
from types import FrameType
from typing import Any, Final

from kernelgauge.model.places import Owner, owner_of

# Torch's dispatcher enters Python through these. `torch.cuda` has the block-sparse operators.
_ENTRY_MODULES: Final = ("torch._ops", "torch.cuda")
_ENTRY_PACKAGE: Final = "torch._native."


def is_part_of_an_operator(kernel: Any) -> bool:
    """Whether torch defines the kernel or autotuner, and one of its operators is launching it."""
    home = getattr(kernel, "base_fn", kernel).__module__ or ""
    if not home.startswith("torch.") or home.startswith("torch._inductor."):
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in _ENTRY_MODULES or (module.startswith(_ENTRY_PACKAGE) and module != home):
            return True
        if owner_of(frame.f_code.co_filename) not in (Owner.LIBRARY, Owner.HARNESS):
            return False  # The user's code has called the kernel or its wrapper directly.
        frame = frame.f_back
    return False


def is_inductor_launching() -> bool:
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return "torch._inductor.runtime.triton_heuristics" in modules
