"""A problem's file, run again with other values for the numbers that are its sizes."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from kernelgauge.model.errors import DeclarationError, describe

_LEAST_SIZE: Final = 16  # smaller numbers are strides, axes and the sizes of filters
_MAKERS: Final = ("get_inputs", "get_init_inputs")
_SIZES: Final = "__sizes__"


class _Numbers(ast.NodeTransformer):
    """Replaces each large whole number, such as `4 * 1024`, with a lookup by a name."""

    def __init__(self) -> None:
        self.found: dict[str, int] = {}
        self.name = ""  # of the variable that is assigned; empty inside a function

    def visit(self, node: ast.AST) -> Any:
        parts = (ast.Constant, ast.BinOp, ast.operator)
        if not (
            isinstance(node, ast.expr) and all(isinstance(part, parts) for part in ast.walk(node))
        ):
            return self.generic_visit(node)
        value = eval(compile(ast.Expression(node), "<size>", "eval"))
        if type(value) is not int or value < _LEAST_SIZE:
            return node
        name = self.name or f"size_{value}"  # equal numbers in the makers are one size
        while self.name and name in self.found:
            name = f"{self.name}_{len(self.found)}"
        self.found[name] = value
        return ast.parse(f"{_SIZES}[{name!r}]", mode="eval").body

    def assignment(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            value.elts = list(map(self.assignment, target.elts, value.elts))
            return value
        self.name = target.id if isinstance(target, ast.Name) else ""
        return self.visit(value)


class ProblemFile:
    def __init__(self, file: Path) -> None:
        self._file, numbers = file, _Numbers()
        tree = ast.parse(file.read_bytes(), str(file))
        for statement in tree.body:
            if isinstance(statement, ast.Assign):
                statement.value = numbers.assignment(statement.targets[0], statement.value)
            elif isinstance(statement, ast.FunctionDef) and statement.name in _MAKERS:
                numbers.name = ""
                numbers.visit(statement)
        self.numbers: Mapping[str, int] = numbers.found
        self._code = compile(ast.fix_missing_locations(tree), str(file), "exec", dont_inherit=True)
        try:
            names = self.at({})
        except Exception as error:
            raise DeclarationError(f"importing {file} raised {describe(error)}") from None
        for name in ("Model", *_MAKERS):
            if name not in names:
                raise DeclarationError(f"{file} is no KernelBench problem: it has no {name}")

    def at(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """Run the file, and return its globals."""
        names = {
            "__name__": "problem",
            "__file__": str(self._file),
            _SIZES: {**self.numbers, **sizes},
        }
        exec(self._code, names)
        return names
