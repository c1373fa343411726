"""The faults that can be planted: each function here gives the variants of one piece of syntax."""

import ast
import copy
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Final


class Planted(StrEnum):
    MASK = "mask dropped"
    BOUND = "bound off by one"
    OPERATOR = "operator swapped"
    CONSTANT = "constant changed"
    STRIDE = "stride swapped"
    FLOAT_CAST = "cast narrowed"
    INDEX_CAST = "index narrowed"
    STORE = "store removed"
    BARRIER = "barrier removed"


Variant = tuple[Planted, ast.AST]

_BOUNDS: Final = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_EQUALITIES: Final = {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
_OPERATORS: Final[dict[type, type]] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Div: ast.Mult,
    ast.BitOr: ast.BitAnd,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
}
_FUNCTIONS: Final = {
    "maximum": "minimum",
    "minimum": "maximum",
    "max": "min",
    "min": "max",
    "exp": "exp2",
    "exp2": "exp",
    "log": "log2",
    "log2": "log",
    "rsqrt": "sqrt",
    "sqrt": "rsqrt",
    "atomic_add": "atomic_xchg",
}
_MASK_POSITIONS: Final = {"load": 1, "store": 2, "atomic_add": 2, "atomic_max": 2, "atomic_min": 2}
_MASKING: Final = {"mask", "other", "boundary_check", "padding_option"}
_NARROWER: Final = {
    "float32": (Planted.FLOAT_CAST, "bfloat16"),
    "float64": (Planted.FLOAT_CAST, "bfloat16"),
    "int64": (Planted.INDEX_CAST, "int32"),
}


def called(node: ast.AST) -> str:
    """The last name of the function, if `node` is a call."""
    function = getattr(node, "func", None)
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _with(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _of_call(node: ast.Call) -> Iterator[Variant]:
    name, args = called(node), node.args
    if name in _MASK_POSITIONS:
        kept = [keyword for keyword in node.keywords if keyword.arg not in _MASKING]
        yield Planted.MASK, _with(node, args=args[: _MASK_POSITIONS[name]], keywords=kept)
    if name == "where" and len(args) == 3:  # the side that is no fill value
        yield Planted.MASK, args[2] if isinstance(args[1], ast.Constant) else args[1]
    if name == "cdiv" and len(args) == 2:
        yield Planted.BOUND, ast.BinOp(args[0], ast.FloorDiv(), args[1])
    if name == "range" and args:
        stop = min(len(args) - 1, 1)
        short = ast.BinOp(args[stop], ast.Sub(), ast.Constant(1))
        yield Planted.BOUND, _with(node, args=[*args[:stop], short, *args[stop + 1 :]])
    if name == "program_id":
        yield Planted.CONSTANT, ast.BinOp(node, ast.Mult(), ast.Constant(0))
    if name == "float" and args and isinstance(args[0], ast.Constant):  # an infinity
        yield Planted.CONSTANT, ast.Constant(0.0)
    if name in _FUNCTIONS:
        field = "attr" if isinstance(node.func, ast.Attribute) else "id"
        yield Planted.OPERATOR, _with(node, func=_with(node.func, **{field: _FUNCTIONS[name]}))


def _of_operator(node: ast.BinOp) -> Iterator[Variant]:
    if isinstance(node.op, ast.BitAnd):
        yield from ((Planted.MASK, side) for side in (node.left, node.right))
    elif isinstance(node.op, ast.Mult):  # a factor is lost
        yield Planted.OPERATOR, node.right if isinstance(node.left, ast.Constant) else node.left
    elif type(node.op) in _OPERATORS:
        yield Planted.OPERATOR, _with(node, op=_OPERATORS[type(node.op)]())


def variants(node: ast.AST, strides: Sequence[str]) -> Iterator[Variant]:
    """`strides` are the function's parameters that have that word in their names."""
    match node:
        case ast.Call():
            yield from _of_call(node)
        case ast.BinOp():
            yield from _of_operator(node)
        case ast.Compare(ops=[op]) if type(op) in _BOUNDS:
            yield Planted.BOUND, _with(node, ops=[_BOUNDS[type(op)]()])
        case ast.Compare(ops=[op]) if type(op) in _EQUALITIES:
            yield Planted.OPERATOR, _with(node, ops=[_EQUALITIES[type(op)]()])
        case ast.UnaryOp(op=ast.USub() | ast.Invert()):
            yield Planted.OPERATOR, node.operand
        case ast.AugAssign(target=ast.Name(id=name)):
            yield Planted.OPERATOR, ast.Assign([ast.Name(name)], node.value, lineno=0)
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            yield Planted.CONSTANT, ast.Constant(value + 1)
        case ast.Name(id=name, ctx=ast.Load()) if name in strides:
            yield Planted.STRIDE, ast.Name(strides[strides.index(name) - 1])
        case ast.Attribute(attr=name) if name in _NARROWER:
            yield _NARROWER[name][0], _with(node, attr=_NARROWER[name][1])
        case ast.Expr(value=call) if called(call) == "debug_barrier":
            yield Planted.BARRIER, ast.Pass()
        case ast.Expr(value=call) if called(call).startswith(("store", "atomic_")):
            yield Planted.STORE, ast.Pass()
