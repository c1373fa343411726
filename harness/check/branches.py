"""The constexpr branches that no launch compiled, and that the IR therefore never had."""

import ast
import functools
import linecache
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, TypeGuard

from kernelgauge.model.findings import SourceLine

_LEAVE_NO_CODE: Final = ("static_", "multiple_of", "max_contiguous", "max_constancy")
# A condition that is made of these alone can be evaluated with no effect.
_PLAIN: Final = (
    *(ast.Name, ast.Constant, ast.Load, ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.Compare),
    *(ast.boolop, ast.unaryop, ast.operator, ast.cmpop),
)
_OPPOSITES: Final[dict[type, ast.cmpop]] = {
    ast.Eq: ast.NotEq(),
    ast.NotEq: ast.Eq(),
    ast.Is: ast.IsNot(),
    ast.IsNot: ast.Is(),
}


@dataclass(frozen=True, order=True)
class ConstexprBranch:
    file: str
    first: int
    last: int
    condition: str  # which selects it
    lines: tuple[int, ...]  # those of its lines that make code

    def __str__(self) -> str:
        return f"{self.first}-{self.last}" if self.last > self.first else str(self.first)

    def contains(self, other: "ConstexprBranch") -> bool:
        is_inside = self.first <= other.first and other.last <= self.last
        return self.file == other.file and is_inside and str(self) != str(other)


def outermost(branches: Collection[ConstexprBranch]) -> list[ConstexprBranch]:
    return sorted(each for each in branches if not any(outer.contains(each) for outer in branches))


def _functions(file: str) -> list[ast.FunctionDef]:
    return _functions_in("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _functions_in(text: str) -> list[ast.FunctionDef]:
    try:
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:  # it was edited during the run
        return []


def _span(nodes: list[Any]) -> range:
    return range(nodes[0].lineno, (nodes[-1].end_lineno or 0) + 1)


def _sides(
    file: str, node: ast.If | ast.IfExp
) -> Iterator[tuple[bool, list[Any], ConstexprBranch]]:
    """The value of the condition, the code and the branch, for each side that has any code."""
    for value, side in ((True, node.body), (False, node.orelse)):
        if nodes := side if isinstance(side, list) else [side]:
            test = node.test if value else _negated(node.test)
            inner = (each for outer in nodes for each in ast.walk(outer))
            lines = tuple(each.lineno for each in inner if _makes_code(each))
            span = _span(nodes)
            yield value, nodes, ConstexprBranch(file, span[0], span[-1], ast.unparse(test), lines)


def _negated(test: ast.expr) -> ast.expr:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in _OPPOSITES:
        return ast.Compare(test.left, [_OPPOSITES[type(test.ops[0])]], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


def without_code(compiled: Collection[SourceLine]) -> set[ConstexprBranch]:
    """The branches that left no line in the IR, in functions that have some `compiled` lines."""
    found = set()
    for file in {line.file for line in compiled}:
        numbers = {line.line for line in compiled if line.file == file}
        functions = _functions(file)
        for function in functions:
            inner = [
                node for node in ast.walk(function) if node in functions and node is not function
            ]
            own = set(_span([function])).difference(*(_span([node]) for node in inner))
            if numbers.isdisjoint(own):
                continue
            for node in ast.walk(function):
                if not isinstance(node, ast.If):
                    continue
                for _, nodes, branch in _sides(file, node):
                    if branch.lines and numbers.isdisjoint(_span(nodes)):
                        found.add(branch)
    return found


def by_constants(
    kernel: str, lines: Iterable[SourceLine], constants: Mapping[str, Any]
) -> Iterator[tuple[ConstexprBranch, bool]]:
    """Each branch that a kernel's own constexpr arguments decide, and whether they select it.

    This also finds those that leave no line of their own in the IR, as in `x if FLAG else y`.
    """
    for file in {line.file for line in lines}:
        numbers = {line.line for line in lines if line.file == file}
        for function in _functions(file):
            if function.name == kernel and not numbers.isdisjoint(_span([function])):
                names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
                assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
                fixed = {name: constants[name] for name in constants.keys() - assigned}
                yield from _decided(file, function.body, fixed)


def _decided(
    file: str, nodes: Iterable[ast.AST], constants: dict[str, Any]
) -> Iterator[tuple[ConstexprBranch, bool]]:
    for node in nodes:
        if not isinstance(node, ast.If | ast.IfExp) or (value := _value(node, constants)) is None:
            yield from _decided(file, ast.iter_child_nodes(node), constants)
            continue
        for selecting, side, branch in _sides(file, node):
            if any(map(_does_something, side)):
                yield branch, selecting == value
            if selecting == value:
                yield from _decided(file, side, constants)


def _value(node: ast.If | ast.IfExp, constants: dict[str, Any]) -> bool | None:
    """None if the constants alone do not decide the condition."""
    if not all(isinstance(part, _PLAIN) for part in ast.walk(node.test)):
        return None
    try:
        code = compile(ast.Expression(node.test), "<condition>", "eval")
        return bool(eval(code, {"__builtins__": {}}, constants))
    except (NameError, TypeError, ArithmeticError):
        return None


def _is_a_hint(node: ast.AST) -> bool:
    calls = [ast.unparse(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)]
    return any(call.rpartition(".")[2].startswith(_LEAVE_NO_CODE) for call in calls)


def _does_something(node: ast.AST) -> bool:
    is_a_refusal = isinstance(node, ast.Pass | ast.Raise | ast.Assert)
    return not (is_a_refusal or (isinstance(node, ast.Expr) and _is_a_hint(node)))


def _makes_code(node: ast.AST) -> TypeGuard[ast.stmt]:
    """A plain copy, a constexpr, a hint or a static assertion leaves no IR even if compiled."""
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.Return):
        return False
    if isinstance(node, ast.AugAssign):
        return True
    computes = (isinstance(part, ast.Call | ast.BinOp | ast.Compare) for part in ast.walk(node))
    return any(computes) and not _is_a_hint(node)
