"""Import a kernel's file from a release on the path, without the rest of its library.

These libraries need compiled extensions and dozens of packages. A kernel's file needs only a few
helpers, which are written out here. Any other name that it imports raises when it is called.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import triton
import triton.language as tl


def ignore(*args, **kwargs):
    pass


def multiprocessors(device=0):
    return torch.cuda.get_device_properties(device).multi_processor_count


HELPERS = {
    "triton": triton,
    "tl": tl,
    "HAS_TRITON": True,
    "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda n: 1 << (n - 1).bit_length(),
    "init_logger": lambda name: SimpleNamespace(info_once=ignore, warning_once=ignore),
    "input_guard": lambda function: function,
    "torch_version_at_least": lambda version: torch.__version__ >= version,
    "is_cuda": lambda: torch.version.hip is None,
    "is_hip": lambda: torch.version.hip is not None,
    "get_device_name": lambda: torch.cuda.get_device_name(),
    "current_platform": SimpleNamespace(get_device_name=lambda: torch.cuda.get_device_name()),
    "num_compute_units": multiprocessors,
    "gpu_sync_allowed": contextlib.nullcontext,
    "is_blackwell_deep_gemm_used": lambda: False,
    "NULL_BLOCK_ID": 0,
    "VLLM_TUNED_CONFIG_FOLDER": None,
}


class Missing:
    def __init__(self, *args, **kwargs):
        raise NotImplementedError(f"{type(self).__name__} has no stand-in: add one to HELPERS")


class StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name in HELPERS:
            return HELPERS[name]
        return type(name, (Missing,), {})


class Importer:
    """Finds the `real` modules in the release, and a stand-in for the library's others."""

    def __init__(self, real):
        self.real = real
        self.library = real[0].partition(".")[0]
        self.root = Path(importlib.machinery.PathFinder.find_spec(self.library).origin).parents[1]

    def find_spec(self, name, path=None, target=None):
        if name in self.real:
            file = self.root / f"{name.replace('.', '/')}.py"
            return importlib.util.spec_from_file_location(name, file)
        if name.partition(".")[0] in (self.library, "einops"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def load(name, *companions):
    """The module `name`. Of its library, only it and its `companions` are really imported."""
    importer = Importer([name, *companions])
    sys.meta_path.insert(0, importer)
    try:
        return importlib.import_module(name)
    finally:
        sys.meta_path.remove(importer)
