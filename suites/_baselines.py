"""Baselines that cost nothing until a benchmark calls them."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

Function = Callable[..., Any]


def baselines(eager: Function, liger: Function | None = None) -> dict[str, Function]:
    """`eager`, the same compiled, and `liger(its functional module, ...)` if that is installed."""
    compiled = functools.cache(lambda: torch.compile(eager, dynamic=False))
    found: dict[str, Function] = {
        "torch": eager,
        "torch.compile": lambda **inputs: compiled()(**inputs),
    }
    if liger is not None and find_spec("liger_kernel"):
        module = "liger_kernel.transformers.functional"
        found["liger"] = lambda **inputs: liger(import_module(module), **inputs)
    return found
