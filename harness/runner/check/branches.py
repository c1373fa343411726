"""The lines of constexpr branches that no launch compiled, and that the IR therefore never had."""

import ast
import linecache
from collections.abc import Collection, Iterator
from typing import Final, TypeGuard

from kernelgauge.model.findings import SourceLine

_LEAVE_NO_CODE: Final = ("static_", "multiple_of", "max_contiguous", "max_constancy")


def never_compiled(compiled: Collection[SourceLine]) -> set[SourceLine]:
    """In the functions that have some of the `compiled` lines."""
    found = set()
    for file in {line.file for line in compiled}:
        numbers = {line.line for line in compiled if line.file == file}
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except SyntaxError:  # it was edited during the run
            continue
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        for function in functions:
            inner = [
                node for node in ast.walk(function) if node in functions and node is not function
            ]
            own = set(_span([function])).difference(*(_span([node]) for node in inner))
            if not numbers.isdisjoint(own):
                found |= {SourceLine(file, number) for number in _left_out(function, numbers)}
    return found


def _span(statements: list[ast.stmt] | list[ast.FunctionDef]) -> range:
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)


def _left_out(function: ast.FunctionDef, compiled: set[int]) -> Iterator[int]:
    for node in ast.walk(function):
        if not isinstance(node, ast.If):
            continue
        for branch in filter(None, [node.body, node.orelse]):
            if compiled.isdisjoint(_span(branch)):
                statements = (inner for statement in branch for inner in ast.walk(statement))
                yield from (inner.lineno for inner in statements if _makes_code(inner))


def _makes_code(node: ast.AST) -> TypeGuard[ast.stmt]:
    """A plain copy, a constexpr, a hint or a static assertion leaves no IR even if compiled."""
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.Return):
        return False
    if isinstance(node, ast.AugAssign):
        return True
    parts = list(ast.walk(node))
    calls = [ast.unparse(part.func) for part in parts if isinstance(part, ast.Call)]
    if any(call.rpartition(".")[2].startswith(_LEAVE_NO_CODE) for call in calls):
        return False
    return bool(calls) or any(isinstance(part, ast.BinOp | ast.Compare) for part in parts)
