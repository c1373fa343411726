"""The functions of device/card.cpp, each without its prefix."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path
from types import SimpleNamespace

Callback = ctypes.CFUNCTYPE(None)

# The result's type comes first.
_SIGNATURES = {
    "count": [c_int],
    "is_visible": [c_bool],
    "in_bad_fork": [c_bool],
    "physical": [c_int, c_int],
    "initialize": [None],
    "current_device": [c_int],
    "set_device": [None, c_int],
    "current_stream": [c_int64, c_int],
    "set_stream": [None, c_int, c_int64],
    "milliseconds_between": [c_double, c_void_p, c_void_p],
    "default_generator": [py_object, c_int],
    "sticky_error": [c_int],
    "describe": [c_char_p, c_int],
    "end_context": [None, c_int],
    "spend": [None, c_double],
    "sync_debug_mode": [c_int],
    "set_sync_debug_mode": [None, c_int],
    "heap_base": [c_void_p, c_int],
    "heap_extent": [c_size_t, c_int],
    "resize_storage": [None, c_void_p, c_size_t],
    "memory_fraction": [c_double, c_int],
    "set_memory_fraction": [None, c_double, c_int],
    "is_capturing": [c_bool],
    "capture_launch": [None, Callback],
    "graph_new": [c_void_p],
    "graph_delete": [None, c_void_p],
    "graph_register_generator": [None, c_void_p, py_object],
    "graph_begin": [None, c_void_p, c_int64],
    "graph_end": [c_size_t, c_void_p],
    "graph_replay": [None, c_void_p],
}

card = SimpleNamespace()


def load(torch_folder: Path) -> None:
    ctypes.CDLL(str(torch_folder / "lib" / "libtorch_python.so"))
    library = ctypes.PyDLL(os.environ["STAND_IN_CARD_LIBRARY"])
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, f"card_{name}")
        function.restype, function.argtypes = result, parameters
        setattr(card, name, function)
