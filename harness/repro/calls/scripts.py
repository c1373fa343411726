"""Get functions out of a script without running the script: only what they need is executed."""

import ast
import symtable
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

_DEFINITIONS: Final = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SIMPLE: Final = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)
_BLOCKS: Final = ("body", "handlers", "orelse", "finalbody")
# A statement that begins so sets up the process, and is always run.
_SETUP: Final = (
    *("sys.path", "torch.backends.", "torch.set_", "triton.set_allocator"),
    *("torch.library.", "torch.ops.load_library", "from __future__"),
)


@dataclass(frozen=True, eq=False)
class _Statement:
    node: ast.stmt
    binds: frozenset[str]  # the globals that it assigns or changes
    reads: frozenset[str]  # with those of the conditions around it
    is_setup: bool
    in_a_loop: bool  # Such a statement is never run.

    @property
    def is_computed(self) -> bool:
        """Whether it assigns a value that the source alone does not give."""
        is_assignment = isinstance(self.node, ast.Assign | ast.AnnAssign | ast.AugAssign)
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(self.node))
        return self.in_a_loop or (is_assignment and has_call)


def _reads_of(table: symtable.SymbolTable) -> set[str]:
    used = [symbol for symbol in table.get_symbols() if symbol.is_referenced()]
    found = {symbol.get_name() for symbol in used if symbol.is_global()}
    return found.union(*map(_reads_of, table.get_children()))


def _table_of(node: ast.AST) -> symtable.SymbolTable:
    return symtable.symtable(ast.unparse(node), "<statement>", "exec")


def _root_of(node: ast.AST) -> set[str]:
    """The name at the left of `a.b[c].d(e)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _changed_by(node: ast.stmt) -> set[str]:
    """The objects that a statement adds to, as `table[key] = f` and `op.register_fake(f)` do."""
    changed: set[str] = set()
    for target in getattr(node, "targets", ()):
        changed |= _root_of(target)
    calls = [node.value] if isinstance(node, ast.Expr) else getattr(node, "decorator_list", ())
    for call in calls:
        called = call.func if isinstance(call, ast.Call) else call
        if isinstance(called, ast.Attribute) and called.attr.startswith(("register", "append")):
            changed |= _root_of(called)
    return changed


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test)


def _statements(block: list[Any], around: frozenset[str], in_a_loop: bool) -> Iterator[_Statement]:
    for node in block:
        if isinstance(node, (*_DEFINITIONS, *_SIMPLE)):
            table = _table_of(node)
            binds = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
            head = "\n".join(map(ast.unparse, getattr(node, "decorator_list", None) or [node]))
            is_setup = head.startswith(_SETUP) or head.endswith("import *")
            reads = around | _reads_of(table)
            # A variable that is set from anything but a literal may hold a secret.
            if head.startswith("os.environ"):
                is_setup = reads == {"os"}
            else:
                binds |= _changed_by(node)
            yield _Statement(node, frozenset(binds), reads, is_setup, in_a_loop)
            continue
        condition = getattr(node, "test", None) or getattr(node, "type", None)
        inner = around | _reads_of(_table_of(condition)) if condition else around
        loops = in_a_loop or isinstance(node, ast.For | ast.While)
        for name in _BLOCKS:
            yield from _statements(getattr(node, name, []), inner, loops)


def _pruned(block: list[Any], kept: Collection[ast.stmt]) -> list[Any]:
    """The kept statements with the `if` and `try` around them. A `with` is not entered."""
    left = []
    for node in block:
        if node in kept:
            left.append(node)
        elif isinstance(node, ast.With) or _is_main_guard(node):
            left += _pruned(node.body, kept)
        elif isinstance(node, ast.If | ast.Try) and any(inner in kept for inner in ast.walk(node)):
            for part in (node, *getattr(node, "handlers", ())):
                part.body = _pruned(part.body, kept) or [ast.copy_location(ast.Pass(), part)]
            node.orelse = _pruned(node.orelse, kept)
            if isinstance(node, ast.Try):
                node.finalbody = _pruned(node.finalbody, kept)
                node.finalbody.append(ast.copy_location(ast.Pass(), node))
            left.append(node)
    return left


class Script:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._tree = ast.parse(file.read_bytes(), str(file))
        self._statements = list(_statements(self._tree.body, frozenset(), in_a_loop=False))

    def is_computed(self, name: str) -> bool:
        """Whether only a run gives this global its value, as for `args = parser.parse_args()`."""
        binding = [statement for statement in self._statements if name in statement.binds]
        return not binding or any(statement.is_computed for statement in binding)

    def needs(
        self, names: Collection[str], given: Callable[[str], bool]
    ) -> tuple[set[ast.stmt], set[str]]:
        """The statements that `names` need, and the globals that those read.

        `given(name)` says whether a value is at hand, so that no statement must compute it.
        """
        every_read = set().union(*(statement.reads for statement in self._statements))
        kept, waiting, seen = set(), list(names), set()
        uses_operators = "torch.ops." in ast.unparse(self._tree)
        for statement in self._statements:
            # An import may be there to register operators, above all if nothing reads its name.
            is_import = isinstance(statement.node, ast.Import | ast.ImportFrom)
            registers = is_import and (uses_operators or statement.binds.isdisjoint(every_read))
            if (statement.is_setup or registers) and not statement.in_a_loop:
                kept.add(statement.node)
                waiting += statement.reads
        while waiting:
            name = waiting.pop()
            if name in seen:
                continue
            seen.add(name)
            if self.is_computed(name) and given(name):
                continue
            for statement in self._statements:
                if name in statement.binds and not statement.in_a_loop:
                    kept.add(statement.node)
                    waiting += statement.reads
        return kept, seen

    def run(self, names: Collection[str], values: Mapping[str, Any], into: dict[str, Any]) -> None:
        """Define `names` in the namespace `into`. `values` has globals as the real run had them."""
        kept, seen = self.needs(names, values.__contains__)
        into |= {name: values[name] for name in seen if name in values and self.is_computed(name)}
        self._tree.body = _pruned(self._tree.body, kept)
        arguments, sys.argv = sys.argv, [str(self._file)]
        try:
            exec(compile(self._tree, str(self._file), "exec", dont_inherit=True), into)
        finally:
            sys.argv = arguments
