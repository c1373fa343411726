"""Group the values that a program computes by the statements of its source, and name them.

The compiler's names are approximate, since it gives a variable's name to each step toward it. So a
variable is the last value that its assignment computes and that other statements use.
"""

import ast
import linecache
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from kernelgauge.engines.core.observer import Computed
from kernelgauge.model.findings import SourceLine


@dataclass(frozen=True)
class SourceStatement:
    """A simple statement, or the header of a compound one."""

    start: SourceLine
    last_line: int
    function: str = ""
    targets: tuple[str, ...] = ()  # the variables that it assigns
    reads: tuple[str, ...] = ()
    locals: frozenset[str] = frozenset()  # of its function
    is_branch: bool = False
    is_pairwise: bool = False  # as `a, b = x + 1, y + 1` is

    def holds(self, line: SourceLine) -> bool:
        return line.file == self.start.file and self.start.line <= line.line <= self.last_line


@dataclass(frozen=True)
class KernelVariable:
    value: Computed
    line: int  # where it got that value


@dataclass(frozen=True)
class Visit:
    """One execution of a statement."""

    statement: SourceStatement
    results: tuple[Computed, ...]
    variables: Mapping[str, KernelVariable]  # when it has ended, oldest first


def _names_in(nodes: Iterable[ast.AST], context: type) -> tuple[str, ...]:
    names = [inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)]
    return tuple(dict.fromkeys(name.id for name in names if isinstance(name.ctx, context)))


def _statement(file: str, node: ast.stmt, function: ast.FunctionDef) -> SourceStatement:
    body = getattr(node, "body", None)
    header: list[ast.AST] = [node]
    if body:
        header = [part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt)]
    # The compiler turns an `if` that only picks among values into a selection on its line.
    targets = _names_in([node] if isinstance(node, ast.If) else header, ast.Store)
    updated = targets if isinstance(node, ast.AugAssign) else ()
    parameters = [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
    first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
    return SourceStatement(
        SourceLine(file, first),
        max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno,
        function.name,
        targets,
        (*updated, *_names_in(header, ast.Load)),
        frozenset([*parameters, *_names_in([function], ast.Store)]),
        isinstance(node, ast.If),
        isinstance(getattr(node, "value", None), ast.Tuple),
    )


class SourceIndex:
    def __init__(self) -> None:
        self._by_file: dict[str, dict[int, SourceStatement]] = {}

    def statement_at(self, line: SourceLine) -> SourceStatement:
        """A line of a file that cannot be read as Python is a statement of its own."""
        if line.file not in self._by_file:
            self._by_file[line.file] = self._statements_of(line.file)
        return self._by_file[line.file].get(line.line) or SourceStatement(line, line.line)

    def _statements_of(self, file: str) -> dict[int, SourceStatement]:
        linecache.checkcache(file)
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            return {}
        found: dict[int, SourceStatement] = {}
        for function in ast.walk(tree):  # Inner functions come later, and so win.
            if isinstance(function, ast.FunctionDef):
                for node in ast.walk(function):
                    if isinstance(node, ast.stmt):
                        statement = _statement(file, node, function)
                        lines = range(statement.start.line, statement.last_line + 1)
                        found |= dict.fromkeys(lines, statement)
        return found


def _variable_of(value: Computed, statement: SourceStatement) -> str | None:
    """The compiler tells values of one name apart by a suffix."""
    names = (value.name, re.sub(r"_\d+$", "", value.name))
    return next((name for name in names if name in statement.locals), None)


def _assigned(statement: SourceStatement, results: list[Computed]) -> dict[str, Computed | None]:
    """The new value of each variable, or None where it has changed to one that is not known."""
    given = {_variable_of(each, statement): each for each in results if not each.operation}
    if given:
        return {name: value for name, value in given.items() if name}
    used = [
        value
        for value in results
        if any(not any(map(statement.holds, frames)) for frames in value.used_at)
    ]
    targets = statement.targets
    if statement.is_branch:
        used = [value for value in used if value.operation == "select"]
    if not used:
        return {}
    if len(targets) == 1:
        return {targets[0]: used[-1]}
    if statement.is_pairwise and len(used) == len(targets):
        return dict(zip(targets, used, strict=True))
    named = {_variable_of(value, statement): value for value in used}
    last = results[-len(targets) :]
    has_several_results = len({(each.operation, each.name) for each in last}) == 1
    if targets and has_several_results and last[0].operation in ("split", "reduce", "scan", "call"):
        return dict(zip(targets, last, strict=False))
    return {name: named.get(name) for name in targets}


@dataclass
class _OpenStatement:
    statement: SourceStatement
    results: list[Computed] = field(default_factory=list)
    inner_scope: dict[str, KernelVariable] = field(
        default_factory=dict
    )  # of a function that it calls


def visits_of(
    values: Iterable[Computed], index: SourceIndex, constants: Mapping[str, KernelVariable]
) -> list[Visit]:
    """The visits in the order in which they end, so that of a call follows those in its body."""
    visits: list[Visit] = []
    kernel_scope = dict(constants)
    stack: list[_OpenStatement] = []

    def close() -> None:
        ended = stack.pop()
        scope = stack[-1].inner_scope if stack else kernel_scope
        for name, value in _assigned(ended.statement, ended.results).items():
            old = scope.pop(name, None)
            if value is not None:
                is_carried = old and not value.operation and name not in ended.statement.targets
                line = old.line if old and is_carried else ended.statement.start.line
                scope[name] = KernelVariable(replace(value, name=name), line)
        # A helper has no values for its parameters, so its callers' variables are shown with it.
        visible = dict(kernel_scope)
        for caller in stack:
            visible |= caller.inner_scope
        visits.append(Visit(ended.statement, tuple(ended.results), visible))

    for value in values:
        path = [index.statement_at(frame) for frame in reversed(value.frames)]
        while [each.statement for each in stack] != path[: len(stack)]:
            close()
        stack += [_OpenStatement(statement) for statement in path[len(stack) :]]
        for each in stack:
            each.results.append(value)
    while stack:
        close()
    return visits
