"""Make the objects of a bundle again, from today's source. This imports what the bundle names."""

import collections
import functools
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, Final, NoReturn

import torch
import triton

from kernelgauge.model.errors import Unsupported, UsageError
from kernelgauge.model.places import is_harness
from kernelgauge.repro.calls.names import WRAPPED, is_internal
from kernelgauge.repro.calls.objects import CONTAINERS, Entry, codes_named, compiled
from kernelgauge.repro.calls.scripts import Script
from kernelgauge.repro.codec import Decoder
from kernelgauge.repro.places import find_file
from kernelgauge.workers import modules
from kernelgauge.workers.sources import is_installed

# A bundle chooses the arguments of what it names, so it may not name `os.system` or `torch.load`.
_FROM_PYTHON: Final = (
    *("math.", "operator.", "_operator.", "types.SimpleNamespace", "argparse.Namespace"),
    *(f"builtins.{name}" for name in ("abs", "bool", "float", "int", "len", "max", "min", "sum")),
)
_FROM_TORCH: Final = (
    *("torch.nn.", "torch.functional.", "torch.autograd.function.", "torch._C.", "torch._tensor."),
    *("torch.special.", "torch.linalg.", "torch._ops.", "torch._library.custom_ops.CustomOpDef"),
)


class NotStored:
    """Stands for a value that the bundle could not hold. Any use leaves the call unchecked."""

    def __init__(self, label: str) -> None:
        self.label = label

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(f"the bundle could not hold {self.label}")

    __call__ = __bool__ = __iter__ = __getitem__ = __enter__ = __exit__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __deepcopy__(self, memo: Any) -> "NotStored":
        return self


def _require_harmless(value: Any) -> None:
    if isinstance(value, type) and issubclass(value, Exception):
        return
    if not isinstance(getattr(value, "__module__", None), str):
        value = getattr(value, "__objclass__", type(value))
    name = f"{value.__module__}.{getattr(value, '__name__', type(value).__name__)}"
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    is_refused = is_internal(name)
    if package == "torch":
        is_operator = value.__module__ == "torch" and not isinstance(value, FunctionType)
        is_refused = not (is_operator or name.startswith(_FROM_TORCH))
    elif package in sys.stdlib_module_names and (file is None or is_installed(file)):
        is_refused = not name.startswith(_FROM_PYTHON)
    if is_refused:
        raise UsageError(f"the bundle names {name}, which a replay does not call: use --target")


def _attribute(owner: Any, name: str) -> Any:
    if name.startswith("__") and name not in (*WRAPPED, "__call__", "__init__"):
        raise UsageError(f"the bundle names the attribute {name}, which a replay does not read")
    if not hasattr(owner, name):
        where = getattr(owner, "__file__", None) or getattr(owner, "__name__", "its owner")
        raise UsageError(f"{where} has no `{name}` now: name today's code with --target")
    return getattr(owner, name)


class ObjectDecoder:
    """Decodes as `plain` does, and makes each object that a value refers to."""

    def __init__(self, plain: Decoder, stored: Mapping[str, Any], bundle: Path) -> None:
        self._stored, self._bundle = stored, bundle
        self._plain = plain
        self._made: dict[int, Any] = {}
        self._script: ModuleType | None = None

    def __call__(self, node: Any) -> Any:
        match node:
            case {"object": index}:
                if index not in self._made:
                    self._made[index] = self._make(index, self._stored["objects"][index])
                return self._made[index]
            case {"list": items}:
                return [self(item) for item in items]
            case {"tuple": items}:
                return tuple(self(item) for item in items)
            case {"dict": pairs}:
                return {key: self(item) for key, item in pairs}
        return self._plain(node)

    def _make(self, index: int, entry: Entry) -> Any:
        match entry:
            case {"container": name, "arguments": arguments}:
                return CONTAINERS[name](*self(arguments))
            case {"generator": state}:
                return torch.Generator().set_state(self(state).cpu())
            case {"array": tensor, "is_scalar": is_scalar}:
                array = self(tensor).cpu().numpy()
                return array[()] if is_scalar else array
            case {"named": path}:
                return self._at(self._module(entry), path)
            case {"operator": path, "defined_by": source}:
                is_lost = isinstance(defined := self(source), NotStored)
                return defined if is_lost else self._at(torch.ops, path)
            case {"jit": function, "options": options}:
                return triton.jit(self._function(index, function), **self(options))
            case {"attribute": name, "of": owner}:
                return self._at(self(owner), [name])
            case {"method": function, "of": owner}:
                return MethodType(self(function), self(owner))
            case {"partial": parts}:
                function, args, keywords = self(parts)
                return functools.partial(function, *args, **keywords)
            case {"named_tuple": kind, "items": items}:
                return tuple.__new__(self(kind), self(items))
            case {"instance": _}:
                return self._instance(index, entry)
            case {"function": _}:
                return self._function(index, entry)
        return NotStored(entry["lost"])

    def _at(self, found: Any, path: list[str]) -> Any:
        if isinstance(found, NotStored):
            return found
        for name in path:
            found = _attribute(found, name)
        if callable(found):
            _require_harmless(found)
        return found

    def _module(self, entry: Entry) -> ModuleType:
        name = entry["module"]
        if name == "__main__":
            return self._script_module(entry)
        if name.partition(".")[0] in sys.stdlib_module_names and entry["is_installed"]:
            if name not in sys.modules:  # Some of Python's own modules act when they are imported.
                raise UsageError(f"the bundle names {name}, which a replay does not import")
            return importlib.import_module(name)
        if entry["is_installed"]:
            return modules.import_module(name)
        return modules.import_file(self._file(entry))

    def _file(self, entry: Entry) -> Path:
        found = find_file(entry["file"], entry["relative_file"], entry["module"], self._bundle)
        if found is None:
            raise UsageError(
                f"the call's code was in {entry['file']}, which is not on this machine. "
                "Run this from the project's root, or name an op with --target FILE::op"
            )
        return found

    def _script_module(self, entry: Entry) -> ModuleType:
        if self._script is None:
            file, script = self._file(entry), self._stored["script"]
            values = {name: self(node) for name, node in script["globals"].items()}
            later = script.get("modules", {})  # Their classes may be the script's own.
            values |= dict.fromkeys(later)
            self._script = modules.import_part_of(
                file, lambda namespace: Script(file).run(script["names"], values, namespace)
            )
            vars(self._script).update({name: self(node) for name, node in later.items()})
        return self._script

    def _instance(self, index: int, entry: Entry) -> Any:
        """No code of the class runs: the object is allocated, and given its attributes."""
        kind = self(entry["instance"])
        if index in self._made:  # It is a global of the script that has just given its class.
            return self._made[index]
        bases = (collections.OrderedDict, dict, object)
        base: Any = next(base for base in bases if issubclass(kind, base))
        is_namespace = kind.__module__ == "types"
        made = self._made[index] = kind() if is_namespace else base.__new__(kind)
        if isinstance(made, torch.nn.Module):
            vars(made).update(vars(torch.nn.Module()))
        for name, value in self(entry["attributes"]).items():
            if name in getattr(kind, "__slots__", ()) or not hasattr(made, "__dict__"):
                object.__setattr__(made, name, value)
            else:
                vars(made)[name] = value
        for key, value in self(entry["items"]):
            base.__setitem__(made, key, value)
        return made

    def _function(self, index: int, entry: Entry) -> FunctionType:
        module, name = self._module(entry), entry["function"]
        if is_harness(module.__name__) or module.__name__.partition(".")[0] == "torch":
            raise UsageError(f"the bundle names a function inside {module.__name__}: use --target")
        codes = codes_named(compiled(str(module.__file__)), name)
        held = dict(entry["closure"]["dict"])
        code = codes[entry["index"]] if len(codes) == entry["count"] else None
        if code is None or not held.keys() >= set(code.co_freevars):
            raise UsageError(
                f"{name} in {module.__file__} has moved, or needs values that the bundle lacks: "
                "name today's code with --target"
            )
        cells = {variable: CellType() for variable in code.co_freevars}
        made = FunctionType(code, vars(module), closure=tuple(cells.values()))
        self._made[index] = made  # The function may be among the values that it closes on.
        for variable, cell in cells.items():
            cell.cell_contents = self(held[variable])
        made.__defaults__, made.__kwdefaults__ = self(entry["defaults"])
        return made
