"""The words that a function's own code has for the sizes of its tensors."""

import ast
import inspect
import re
import textwrap
from typing import Any

from kernelgauge.workers.command.functions import is_apply


def words_for_sizes(function: Any) -> dict[str, list[str]]:
    """What it calls its tensors' dimensions, in lines such as `batch, _, width = x.shape`."""
    inner = function.__self__.forward if is_apply(function) else function
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(getattr(inner, "_init_fn", inner))))
    except (OSError, TypeError, SyntaxError):
        return {}
    words: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(names := node.targets[0], ast.Tuple):
            if shape := re.fullmatch(r"(\w+)\.(shape|size\(\))", ast.unparse(node.value)):
                found = [getattr(target, "id", "").strip("_") for target in names.elts]
                words.setdefault(shape[1], found)
    return words
