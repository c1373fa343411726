"""A draft of a declaration, and the Python text that it becomes."""

import keyword
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple

from kernelgauge.model.options import Size

_WIDTH: Final = 100
_RESERVED: Final = {"make", "kg", "torch", "dtype", "float", "int", "len", "range", "_"}

Axis = tuple[str, int]  # a tensor's path, and one of its dimensions


@dataclass(frozen=True)
class Extent:
    """A size: `factor` times a product of params, over `divisor` rounded up, plus `offset`."""

    names: tuple[str, ...] = ()
    factor: int = 1
    offset: int = 0
    flag: str = ""  # If this param is false the size is 1, as in a tensor that is broadcast.
    divisor: int = 1

    def __str__(self) -> str:
        if not self.names:
            return str(self.factor + self.offset)
        text = " * ".join(self.names)
        if self.factor != 1:
            text = f"{self.factor} * {text}"
        if self.divisor > 1:
            text = f"({text} + {self.divisor - 1}) // {self.divisor}"
        if self.offset > 0:
            text += f" + {self.offset}"
        elif self.offset < 0:
            text += f" - {-self.offset}"
        return f"{text} if {self.flag} else 1" if self.flag else text

    def as_factor(self) -> str:
        return f"({self})" if self.offset or self.flag or self.divisor > 1 else str(self)

    def at(self, params: Mapping[str, int]) -> int:
        """The size at these params, taking the flag to be true."""
        product = self.factor * math.prod(params[name] for name in self.names)
        return -(-product // self.divisor) + self.offset

    def plus(self, more: int) -> "Extent":
        return replace(self, offset=self.offset + more)


@dataclass
class Param:
    name: str
    seen: list[Any]  # for each call: a size, the code of a choice, or None if the call had none
    is_size: bool = False
    size: Size | None = None  # With no range, it takes `listed`, or else the values that were seen.
    listed: list[int] = field(default_factory=list)
    remark: str = ""

    @property
    def values(self) -> list[Any]:
        found = list(dict.fromkeys(value for value in self.seen if value is not None))
        return sorted(found) if self.is_size else found

    @property
    def is_number(self) -> bool:
        """Whether it was a positive integer in all calls."""
        return all(str(value).isdigit() and int(value) for value in self.values)

    def in_call(self, call: int) -> Any:
        return self.values[0] if self.seen[call] is None else self.seen[call]

    def pin(self, call: int, remark: str) -> None:
        """Fix the param at the value that it had in this call."""
        self.seen, self.size, self.remark = [self.in_call(call)] * len(self.seen), None, remark

    def leave_out(self, code: str, remark: str) -> None:
        self.seen, self.remark = [None if value == code else value for value in self.seen], remark

    def __str__(self) -> str:
        if (size := self.size) is None:
            return f"[{', '.join(map(str, self.listed or self.values))}]"
        step = f", multiple_of={size.multiple_of}" if size.multiple_of > 1 else ""
        return f"kg.size({size.low}, {size.high}{step})"


@dataclass
class Made:
    """The code for a tensor whose layout the harness may choose."""

    path: str
    arguments: list[str]  # of `make.tensor`
    contiguous: str = "True"
    before: str = ""  # the start of a call around it, which needs it contiguous
    after: str = ""

    @property
    def argument(self) -> str:
        return self.path.partition("[")[0]

    def __str__(self) -> str:
        arguments = list(self.arguments)
        if self.contiguous != "False":
            arguments.append(f"contiguous={self.contiguous}")
        return f"{self.before}make.tensor({', '.join(arguments)}){self.after}"


class Integers(NamedTuple):
    """The integer tensors that are small enough to list."""

    cuts: tuple[str, ...] = ()  # the paths of those that cut a size into segments
    loose: tuple[str, ...] = ()  # the paths of the others
    counts: tuple[int, ...] = ()  # how many elements they have together, in each call


@dataclass
class Draft:
    name: str
    origin: str  # the file's first comment, which says where the calls came from
    imports: list[str]
    calls: int
    kernel: str = ""
    reference: str = ""
    params: dict[str, Param] = field(default_factory=dict)
    shapes: dict[str, list[Extent]] = field(default_factory=dict)  # by path
    bounds: dict[str, Extent] = field(
        default_factory=dict
    )  # by path, the size that indices stay below
    scalars: list[Extent] = field(default_factory=list)  # inputs that follow from the sizes
    variables: dict[str, str] = field(default_factory=dict)  # the builder's locals, and their code
    inputs: dict[str, list[str | Made]] = field(default_factory=dict)
    remarks: dict[str, list[str]] = field(default_factory=dict)  # by input, or option of `kg.op`
    edits: list[str] = field(default_factory=list)  # what a person must do before it runs
    dtypes: list[str] = field(default_factory=list)  # the case's dtype in each call
    gpus: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)  # params limited to the combinations seen
    mutates: list[str] = field(default_factory=list)
    contiguous_upstream: bool = False
    cases: list[dict[str, Any]] = field(default_factory=list)
    workloads: list[int] = field(default_factory=list)  # the calls to use, by index
    integers: Integers = field(default_factory=Integers)

    def free_name(self, wanted: Sequence[str]) -> str:
        """The first of these names that is not taken, or else the last with a number."""
        taken = {
            *_RESERVED,
            *keyword.kwlist,
            *self.params,
            *self.variables,
            *re.findall(r"\w+", " ".join(self.imports)),
        }
        names = [
            re.sub(r"[\W_]+", "_", word, flags=re.ASCII).strip("_").lower() or "n"
            for word in wanted
        ]
        names += [f"{names[-1]}_{at}" for at in range(2, len(taken))]
        return next(name for name in names if name not in taken and name.isidentifier())

    def add_param(self, wanted: Sequence[str], seen: list[Any], *, is_size: bool = False) -> Param:
        name = self.free_name(wanted)
        return self.params.setdefault(name, Param(name, seen, is_size))

    def choice(self, names: Sequence[str], codes: Sequence[str | None]) -> str:
        """Code for whichever of these a case has. Choices that always go together share a param."""
        if len(values := set(codes) - {None}) <= 1:
            return str(next(iter(values), None))
        same = (param for param in self.params.values() if param.seen == list(codes))
        return (next(same, None) or self.add_param(names, list(codes))).name

    def remark(self, about: str, sentence: str) -> None:
        if sentence not in self.remarks.setdefault(about, []):
            self.remarks[about].append(sentence)

    def lists(self) -> list[Param]:
        """The params that are lists of several values that were seen."""
        return [param for param in self.params.values() if param.size is None and param.values[1:]]

    def tie(self, params: Sequence[Param], otherwise: str) -> bool:
        """Limit these params to the combinations seen. Return False if that changes nothing."""
        tied = [param.name for param in self.lists() if param in params or param.name in self.tied]
        if len(tied) < 2 or tied == self.tied:
            return False
        self.tied = tied
        self.remark("where=", f"Pinned to the combinations seen: with others, {otherwise}")
        return True

    def axes_of(self, name: str) -> list[Axis]:
        """The axes whose sizes depend on this param."""
        axes = []
        for path, shape in self.shapes.items():
            axes += [(path, at) for at, extent in enumerate(shape) if name in extent.names]
        return axes

    def axes_naming(self, extent: Extent) -> tuple[Axis, ...]:
        """The first axis of each of its params. Unlike names, axes are the same in all drafts."""
        return tuple(axis for name in extent.names for axis in self.axes_of(name)[:1])

    def params_of(self, call: int) -> dict[str, Any]:
        return {name: param.in_call(call) for name, param in self.params.items()}

    def size_of(self, call: int) -> int:
        return sum(param.in_call(call) for param in self.params.values() if param.is_size)

    def _where(self) -> str:
        conditions = list(dict.fromkeys(self.conditions))
        if len(self.tied) > 1:
            rows = (
                ", ".join(str(self.params[n].in_call(at)) for n in self.tied)
                for at in range(self.calls)
            )
            conditions.append(f"({', '.join(self.tied)}) in [({'), ('.join(dict.fromkeys(rows))})]")
        text = " and ".join(conditions)
        used = [name for name in self.params if re.search(rf"\b{name}\b", text)]
        return f"lambda {', '.join(used)}: {text}" if text else ""

    def _options(self) -> Iterator[str]:
        workloads = [
            self.params_of(at) | ({"dtype": repr(self.dtypes[at])} if self.dtypes else {})
            for at in self.workloads
        ]
        options: dict[str, str | list[str]] = {
            "kernel": self.kernel,
            "reference": self.reference,
            "params": [
                f'"{param.name}": {param},' + _trailing_comment(param.remark)
                for param in self.params.values()
            ],
            "where": self._where(),
            "dtypes": str(list(dict.fromkeys(self.dtypes)) or ["float32"]),
            "gpus": str(self.gpus or ""),
            "mutates": str(self.mutates or ""),
            "contiguous_upstream": "True" if self.contiguous_upstream else "",
            "cases": list(map(_entry, self.cases)),
            "workloads": list(dict.fromkeys(map(_entry, workloads))),
        }
        for name, value in options.items():
            yield from _comments(self.remarks.get(f"{name}=", []), 4)
            if value and isinstance(value, str):
                yield f"{name}={value},"
            elif value:
                opening, closing = "{}" if name == "params" else "[]"
                yield from (f"{name}={opening}", *(f"    {line}" for line in value), f"{closing},")

    def text(self) -> str:
        body = [*(f"{name} = {code}" for name, code in self.variables.items()), "return {"]
        for name, parts in self.inputs.items():
            lines = [
                *_comments(self.remarks.get(name, []), 8),
                f"{name!r}: {''.join(map(str, parts))},",
            ]
            body += [f"    {line}" for line in lines]
        code = [
            "@kg.op(",
            *(f"    {line}" for line in self._options()),
            ")",
            f"def {self.name}({', '.join(['make', *self.params])}):",
            *(f"    {line}" for line in (*body, "}")),
        ]
        uses_torch = any(
            "torch." in line.partition("  # ")[0] for line in code if "#" not in line[:9]
        )
        imports = dict.fromkeys(["import torch", *self.imports] if uses_torch else self.imports)
        header = [*_comments([self.origin], 0), *imports, "", "import kernelgauge as kg", "", ""]
        return "\n".join([*header, *map(_with_double_quotes, code)]) + "\n"


def _with_double_quotes(line: str) -> str:
    """Change single quotes to double ones, if all of the line's strings are plain words."""
    changed = re.sub(r"'(\w*)'", r'"\1"', line)
    return line if re.search("['\"]", re.sub(r"""(['"])\w*\1""", "", line)) else changed


def _entry(params: Mapping[str, Any]) -> str:
    return "{" + ", ".join(f'"{name}": {value}' for name, value in params.items()) + "},"


def _printable(sentence: str) -> str:
    return "".join(char if char.isprintable() else " " for char in sentence)


def _trailing_comment(sentence: str) -> str:
    return f"  # {_printable(sentence)}" if sentence else ""


def _comments(sentences: Sequence[str], indent: int) -> list[str]:
    wrapped = (textwrap.wrap(_printable(sentence), _WIDTH - indent - 2) for sentence in sentences)
    return [f"# {line}" for lines in wrapped for line in lines]
