"""Step through the failing program in pdb.

The emulator runs no Python. So the program's visits are recorded, and then played back as Python
statements that have the kernel's file and lines, and that only update the variables.
"""

import ast
import pdb
from typing import Any

import numpy as np

from kernelgauge.repro.inside.failing import FailingProgram
from kernelgauge.repro.inside.table import as_array, heading_of
from kernelgauge.repro.inside.visits import Visit

_ADVANCE = "__advance__"


def _arrays_of(visit: Visit) -> dict[str, Any]:
    return {name: as_array(variable.value)[()] for name, variable in visit.variables.items()}


def step_through(program: FailingProgram, names: dict[str, Any]) -> None:
    """Stop where the shown visit has ended. `names` are in scope too, behind the variables."""
    start = program.statement.start
    later = program.visits[program.shown :]
    visits = [visit for visit in later if visit.statement.start.file == start.file]
    body: list[ast.stmt] = []
    for visit in visits:
        line = visit.statement.start.line
        [call] = ast.parse(f"{_ADVANCE}()").body
        body.append(ast.increment_lineno(call, line - 1))
    code = compile(ast.Module(body, []), start.file, "exec")
    variables = _arrays_of(visits[0])
    # pdb stops before a statement, so each one brings in the variables of the next. It is made of
    # built-in functions, which pdb does not step into.
    updates = map(_arrays_of, [*visits[1:], visits[-1]])
    scope = {"np": np, **names, _ADVANCE: map(variables.update, list(updates)).__next__}
    print("\n".join(heading_of(program)))
    print(f"The line has run. NumPy arrays in scope: {', '.join(variables)}.")
    print("`n` runs the next line, `c` goes on to this line's next visit, and `q` ends.")
    debugger = pdb.Pdb(nosigint=True)
    debugger.set_break(debugger.canonic(start.file), start.line)
    try:
        debugger.run(code.replace(co_name=program.statement.function), scope, variables)
    finally:
        debugger.clear_all_breaks()
