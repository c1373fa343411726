"""Every mutant of a function's source. Each keeps the function's line numbers."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from kernelgauge.tools.mutate.faults import Planted, called, variants

# What these are given is checked or used by the compiler alone.
_NEVER_ENTERED: Final = {"static_assert", "static_print", "device_assert", "device_print", "assume"}
# The positions of arguments that are axes, shapes and hints. A fault there fails to compile, or
# changes no result.
_STRUCTURAL: Final = {
    **dict.fromkeys(("arange", "program_id", "num_programs"), slice(0, None)),
    **dict.fromkeys(("zeros", "full"), slice(0, 1)),
    **dict.fromkeys(
        (
            *("sum", "max", "min", "argmax", "argmin", "cumsum", "reduce", "associative_scan"),
            *("reshape", "permute", "trans", "expand_dims", "broadcast_to", "flip", "sort"),
            *("multiple_of", "max_contiguous", "max_constancy"),
        ),
        slice(1, None),
    ),
}
_STRUCTURAL_KEYWORDS: Final = {
    *("axis", "dim", "shape", "block_shape", "order", "boundary_check"),
    *("num_stages", "loop_unroll_factor"),
}


@dataclass(frozen=True)
class Branch:
    """One arm of an `if`."""

    lines: range
    by_size: bool  # a comparison of numbers selects it


@dataclass(frozen=True)
class Mutant:
    fault: Planted
    line: int  # all lines count from 0, at the `def`
    before: str
    after: str
    statement: range  # the lines of its statement, without any body
    branches: tuple[Branch, ...]  # that it lies in, outermost first
    names: frozenset[str]  # that the changed piece reads
    text: str  # the whole function

    @property
    def change(self) -> str:
        if self.fault in (Planted.STORE, Planted.BARRIER):
            return f"{self.fault}: {self.before}"
        return f"{self.fault}: {self.before} -> {self.after}"


def _lines(first: ast.AST, last: ast.AST) -> range:
    return range(vars(first)["lineno"] - 1, vars(last)["end_lineno"])


def _children(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Call() if called(node) in _NEVER_ENTERED:
            return
        case ast.Call():
            # `x.sum(1)` has its axis first, and Python's own `max` has none.
            owner = getattr(node.func, "value", None)
            is_method = owner is not None and not ast.unparse(owner).endswith(("tl", "language"))
            fixed = _STRUCTURAL.get(called(node), slice(0)) if owner else slice(0)
            left_out = node.args if is_method and fixed != slice(0) else node.args[fixed]
            yield node.func
            yield from (argument for argument in node.args if argument not in left_out)
            yield from (
                keyword.value
                for keyword in node.keywords
                if keyword.arg not in _STRUCTURAL_KEYWORDS
            )
        case ast.Subscript():
            yield node.value
        case ast.AnnAssign():
            yield from filter(None, [node.value])
        case ast.FunctionDef():
            yield from node.body
        case _:
            yield from ast.iter_child_nodes(node)


def _replaced(text: str, node: ast.AST, new: str) -> str:
    """Offsets count UTF-8 bytes. The new piece takes as many lines as the old one."""
    lines, at = text.encode().splitlines(keepends=True), vars(node)
    head = b"".join(lines[: at["lineno"] - 1]) + lines[at["lineno"] - 1][: at["col_offset"]]
    tail = lines[at["end_lineno"] - 1][at["end_col_offset"] :] + b"".join(lines[at["end_lineno"] :])
    padded = new + "\n" * (at["end_lineno"] - at["lineno"])
    return head.decode() + (f"({padded})" if isinstance(node, ast.expr) else padded) + tail.decode()


def _compares_numbers(test: ast.AST) -> bool:
    return any(isinstance(part, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for part in ast.walk(test))


def mutants_of(text: str) -> Iterator[Mutant]:
    [function] = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    strides = [argument.arg for argument in function.args.args if "stride" in argument.arg.lower()]

    def visit(node: ast.AST, statement: range, branches: tuple[Branch, ...]) -> Iterator[Mutant]:
        if isinstance(node, ast.stmt):
            header = getattr(node, "test", None) or getattr(node, "iter", node)
            statement = _lines(node, header)
        for fault, variant in variants(node, strides):
            before, after = ast.unparse(node), ast.unparse(variant)
            names = frozenset(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
            line, edited = vars(node)["lineno"] - 1, _replaced(text, node, after)
            if before != after:
                yield Mutant(fault, line, before, after, statement, branches, names, edited)
        for child in _children(node):
            arms = (node.body, node.orelse) if isinstance(node, ast.If) else ()
            if isinstance(node, ast.If) and (arm := next((a for a in arms if child in a), None)):
                branch = Branch(_lines(arm[0], arm[-1]), _compares_numbers(node.test))
                yield from visit(child, statement, (*branches, branch))
            else:
                yield from visit(child, statement, branches)

    return visit(function, range(0), ())
