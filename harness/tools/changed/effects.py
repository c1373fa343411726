"""What importing a project does beyond binding names. Any op may depend on that."""

import ast
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelgauge.model.op import Op
from kernelgauge.tools.changed.fingerprint import Fingerprints
from kernelgauge.tools.changed.ownership import Ownership
from kernelgauge.tools.changed.references import attribute_of


def _effects(node: ast.AST) -> Iterator[ast.stmt]:
    """Bare calls, and assignments to what already exists."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.expr():
            return
        case ast.If(test=test) if "__main__" in ast.dump(test):
            return
        case ast.Expr(value=ast.Call()) | ast.Assign(targets=[ast.Attribute() | ast.Subscript()]):
            yield node
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _effects(child)


def _value(node: ast.AST, module: ModuleType) -> Any:
    return attribute_of(module, ast.unparse(node).split("."))


def _reached(effect: ast.stmt, module: ModuleType, owner: Ownership) -> Iterator[Any]:
    """A function that is called only for its effects, or what is put into another library."""
    match effect:
        case ast.Expr(value=ast.Call(func=function, args=args)):
            if all(isinstance(argument, ast.Constant) for argument in args):
                yield _value(function, module)
        case ast.Assign(targets=[ast.Attribute(value=target)], value=value):
            root = vars(module).get(ast.unparse(target).partition(".")[0])
            is_foreign_module = isinstance(root, ModuleType) and not owner.owns(root)
            if is_foreign_module or (isinstance(root, type) and not owner.owns_class(root)):
                yield _value(value, module)


def loaded_modules(owner: Ownership) -> dict[Path, ModuleType]:
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    files = (
        (str(vars(module).get("__file__")), module) for module in modules if owner.owns(module)
    )
    return {Path(file): module for file, module in files if file.endswith(".py")}


def import_effects(owner: Ownership, ops: Collection[Op], environment: dict[str, str]) -> str:
    """A digest. `environment` is the process's, from before the imports."""
    texts, reached = set(), {}
    for file, module in loaded_modules(owner).items():
        declaring = [op.line for op in ops if op.file == file.absolute()]
        for effect in _effects(ast.parse(file.read_bytes())):
            if not any(effect.lineno <= line <= (effect.end_lineno or 0) for line in declaring):
                texts.add(text := ast.dump(effect))
                reached[file.name, text] = list(_reached(effect, module, owner))
    settings = (
        sorted(os.environ.items() - environment.items()),
        repr(torch.get_default_dtype()),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
    )
    return Fingerprints(owner).of(
        [settings, sorted(texts), [reached[key] for key in sorted(reached)]]
    )
