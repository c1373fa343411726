"""Classify callers by module, so that users' code sees fake CUDA and torch sees real devices.

Deciding by the caller's module needs no torch function mode or dispatch mode. So it adds no cost to
ordinary ops, and it still works in backward, in custom-op bodies and in other threads, where torch
switches those modes off.
"""

import sys
from enum import IntEnum
from functools import cache

from kernelgauge.model.places import is_harness


class Role(IntEnum):
    INTERNAL = 0  # sees everything as it is
    RELAY = 1  # sees devices as they are, but may pass on a user's `device="cuda"`
    USER = 2


# The longest matching prefix decides, and a module with none is the user's.
_ROLES = {
    "torch": Role.INTERNAL,
    "torch.amp": Role.RELAY,
    "torch.cuda.amp": Role.RELAY,
    "torch.distributed": Role.RELAY,
    "torch.distributions": Role.RELAY,
    "torch.functional": Role.RELAY,
    "torch.nested": Role.RELAY,
    "torch.nn": Role.RELAY,
    "torch.random": Role.USER,  # `fork_rng` asks `torch.cuda` about the devices that it is given
    "torch.signal": Role.RELAY,
    "torch.testing": Role.RELAY,
    "torch.utils.checkpoint": Role.RELAY,
    "functorch": Role.INTERNAL,
    "safetensors": Role.RELAY,
    "_pytest": Role.INTERNAL,  # `monkeypatch` must save and restore the real attribute
    "inspect": Role.INTERNAL,
}


@cache
def role_of(module: str | None) -> Role:
    if module is None:  # generated code: Dynamo's guards, FX graphs, Triton's binder
        return Role.INTERNAL
    if is_harness(module):
        return Role.INTERNAL
    while module:
        if module in _ROLES:
            return _ROLES[module]
        module = module.rpartition(".")[0]
    return Role.USER


def caller_role() -> Role:
    """The role of the code that called the function which calls this."""
    return role_of(sys._getframe(2).f_globals.get("__name__"))
