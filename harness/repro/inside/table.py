"""One visit of a line as a table that fits a screen, and as a file of arrays."""

import io
import linecache
import zipfile
from collections import Counter
from pathlib import Path
from typing import Final

import numpy as np

from kernelgauge.engines.core.observer import Computed
from kernelgauge.reports.store.files import write_atomically
from kernelgauge.repro.inside.failing import FailingProgram
from kernelgauge.repro.inside.request import TILES_MARK
from kernelgauge.repro.inside.visits import Visit

_MOST_RESULTS: Final = 10
_MOST_VARIABLES: Final = 14
_MOST_SOURCE_LINES: Final = 3
_MOST_LISTED: Final = 4  # elements; a larger tile is shown by its range
# These only move elements about, or belong to the exact run.
_PLUMBING: Final = ("splat", "broadcast", "expand_dims", "reshape", "widen", "narrow", "round")
_IN_WORDS: Final = {
    **{f"{name}{kind}": name for name in ("add", "sub", "mul", "neg", "abs") for kind in "fi"},
    **dict.fromkeys(("divf", "divsi", "divui"), "divide"),
    **dict.fromkeys(("extf", "truncf", "sitofp", "uitofp", "fptosi", "fp_to_fp"), "cast"),
    **dict.fromkeys(("extsi", "extui", "trunci"), "cast"),
    "cmpi": "compare",
    "cmpf": "compare",
    "select": "where",
    "make_range": "arange",
    "maxnumf": "maximum",
    "minnumf": "minimum",
    "andi": "and",
    "ori": "or",
    "remsi": "mod",
    "addptr": "pointer",
    "get_program_id": "program_id",
    "extern_elementwise": "libdevice",
}


def _is_float(values: np.ndarray) -> bool:
    return values.dtype.kind not in "biu"


def as_array(value: Computed) -> np.ndarray:
    """Floats that NumPy lacks, such as bfloat16, become float32, which holds them exactly."""
    values = value.values
    is_foreign = _is_float(values) and values.dtype.type.__module__ != "numpy"
    return values.astype(np.float32) if is_foreign else values


def _defined(value: Computed, like: Computed) -> np.ndarray:
    values = value.values.astype(np.float64) if _is_float(value.values) else value.values
    return values.ravel() if like.undefined is None else values[~like.undefined]


def _number(value: np.generic) -> str:
    return f"{value:.6g}" if isinstance(value, np.floating) else str(value)


def _range_of(values: np.ndarray) -> str:
    if values.dtype == bool and values.size > 1:
        return f"{np.count_nonzero(values):,} of {values.size:,} true"
    if values.size <= _MOST_LISTED:
        return ", ".join(map(_number, values))
    finite = values[np.isfinite(values)]
    parts = []
    if finite.size:
        low, high = finite.min(), finite.max()
        parts.append(f"all {_number(low)}" if low == high else f"{_number(low)} to {_number(high)}")
    counts = {"NaN": np.isnan(values), "inf": values == np.inf, "-inf": values == -np.inf}
    parts += [f"{np.count_nonzero(hit):,} {name}" for name, hit in counts.items() if hit.any()]
    return ", ".join(parts)


def _described(value: Computed) -> str:
    text = _range_of(_defined(value, value))
    if value.pointer_into:
        text = f"{value.pointer_into} + {text}"
    if value.undefined is not None and (count := np.count_nonzero(value.undefined)):
        word = "undefined" if value.stored_at is None else "masked"
        text = ", ".join(filter(None, [text, f"{count:,} {word}"]))
    return text


def _beside_float64(value: Computed, wide: Computed | None) -> str:
    """The largest difference from the exact run, as a share of the largest magnitude."""
    if wide is None or not _is_float(value.values) or wide.values.shape != value.values.shape:
        return ""
    ours, theirs = _defined(value, value), _defined(wide, value)
    both = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~both], theirs[~both], equal_nan=True):
        return _range_of(theirs)
    if np.array_equal(ours[both], theirs[both]):
        return "the same"
    scale = max(np.abs(theirs[both]).max(), np.abs(ours[both]).max())
    return f"off by {np.abs(ours[both] - theirs[both]).max() / scale:.0e}"


def _results_of(visit: Visit | None) -> dict[str, Computed]:
    """The steps of a line, by labels such as `mul` and `mul 2`."""
    results = [each for each in visit.results if each.operation] if visit else []
    has_floats = any(_is_float(each.values) for each in results)
    steps: list[Computed] = []
    for value in results:
        is_index = has_floats and not _is_float(value.values) and not value.pointer_into
        if value is results[-1] or not (value.operation in _PLUMBING or is_index):
            if steps and value.pointer_into and steps[-1].pointer_into:
                steps.pop()  # It was only on the way to this address.
            steps.append(value)
    labelled, counts = {}, Counter[str]()
    for value in steps:
        word = _IN_WORDS.get(value.operation, value.operation)
        counts[word] += 1
        labelled[word if counts[word] == 1 else f"{word} {counts[word]}"] = value
    return labelled


def _row(label: str, line: int, value: Computed, wide: Computed | None) -> tuple[str, ...]:
    dtype = "pointer" if value.pointer_into else value.values.dtype.name
    if not value.frames:
        dtype = "constexpr"
    shape = str(list(value.values.shape)) if value.values.shape else ""
    return label, str(line or ""), dtype + shape, _described(value), _beside_float64(value, wide)


def _variable_rows(visit: Visit, exact: Visit | None) -> tuple[list[tuple[str, ...]], list[str]]:
    """The line's own variables come first, then the newest. Also return the names left out."""
    statement, variables = visit.statement, visit.variables
    order = dict.fromkeys([*statement.targets, *statement.reads, *reversed(list(variables))])
    names = [name for name in order if name in variables]
    rows = []
    for name in names[:_MOST_VARIABLES]:
        wide = exact.variables[name].value if exact and name in exact.variables else None
        rows.append(_row(name, variables[name].line, variables[name].value, wide))
    return rows, names[_MOST_VARIABLES:]


def heading_of(program: FailingProgram) -> list[str]:
    start = program.statement.start
    numbers = range(start.line, program.statement.last_line + 1)[:_MOST_SOURCE_LINES]
    text = " ".join(linecache.getline(start.file, number).strip() for number in numbers)
    lines = [program.heading, f"{start}: {text}", program.remark]
    return list(filter(None, lines))


def table_of(program: FailingProgram) -> list[str]:
    visit, exact = program.visits[program.shown], program.in_float64
    results, wide = _results_of(visit), _results_of(exact)
    steps = [_row(label, 0, value, wide.get(label)) for label, value in results.items()]
    variables, left_out = _variable_rows(visit, exact)
    last_column = "in float64" if exact else ""
    rows = [("variable", "line", "type", "values", last_column), *variables]
    if steps:
        rows = [("step", "", "type", "values", last_column), *steps[-_MOST_RESULTS:], *rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(steps) > _MOST_RESULTS:
        lines.insert(1, f"  ({len(steps) - _MOST_RESULTS} earlier steps)")
    if steps:
        lines.insert(len(lines) - len(variables) - 1, "")
    if left_out:
        lines.append(f"  and {len(left_out)} older variables, which --tiles and --pdb have")
    return [*heading_of(program), *lines]


def save_tiles(program: FailingProgram, file: Path) -> str:
    """Write the variables and the steps of the visit, and return a sentence that says so."""
    arrays = {}
    for visit, suffix in ((program.visits[program.shown], ""), (program.in_float64, ".float64")):
        values = {name: each.value for name, each in visit.variables.items()} if visit else {}
        for label, value in _results_of(visit).items():
            values[f"step.{label.replace(' ', '')}"] = value
        for name, value in values.items():
            if not suffix or _is_float(value.values):
                arrays[name + suffix] = as_array(value)
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:  # `np.savez` takes no array named `file`.
        archive.comment = TILES_MARK
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array)
    write_atomically(file, stream.getvalue())
    return f"Tiles: {file}, with {len(arrays)} arrays for numpy.load"
