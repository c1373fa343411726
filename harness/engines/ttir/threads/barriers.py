"""Where a kernel's threads wait for one another, as its PTX or AMDGCN says.

Reductions, products and changes of layout have barriers of their own.
"""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Final

from kernelgauge.engines.core.races import Use
from kernelgauge.engines.ttir.ir.syntax import is_tritons
from kernelgauge.model.findings import SourceLine

Place = tuple[str, int]  # a file's name and a line

BLOCK_WIDE, WARP_WIDE = "block", "warp"


@dataclass(frozen=True)
class _Dialect:
    kinds: dict[Use | str, str]  # each is a pattern, as the other fields are
    label: str
    branch: str  # with the groups `condition` and `target`. The end of the kernel has no target.


_PTX: Final = _Dialect(
    kinds={
        Use.READ: r"\b(ld(\.\w+)*\.global|cp\.async\.c[ag]\.)",
        Use.WRITE: r"\bst(\.\w+)*\.global",
        Use.ATOMIC: r"\b(atom|red)(\.\w+)*\.global",
        BLOCK_WIDE: r"\b(bar|barrier)(\.cta)?\.(sync|red)",
        WARP_WIDE: r"\b(bar\.warp|shfl|redux|vote|mma|ldmatrix)\.sync",
    },
    label=r"(\$L__BB\w+):",
    branch=r"(?P<condition>@\S+\s+)?(?:bra(?:\.uni)?\s+(?P<target>\$L__BB\w+)|ret);",
)
_AMDGCN: Final = _Dialect(
    kinds={
        Use.READ: r"^(global|buffer|flat|s)_load_",
        Use.WRITE: r"^(global|buffer|flat)_store_",
        Use.ATOMIC: r"^(global|buffer|flat)_atomic_",
        BLOCK_WIDE: r"^(s_barrier|; wave barrier)",  # The second is that of a lone wavefront.
        WARP_WIDE: r"^(ds_(b?permute|swizzle)|v_mfma|v_\w+_dpp)",
    },
    label=r"(\.LBB\w+):",
    # A far jump adds the distance to its target to the program counter.
    branch=r"s_endpgm|s_(?:branch |(?P<condition>cbranch_\w+) |add_u32 .*\()(?P<target>\.LBB\w+)",
)
# AMDGCN has the folder before the name.
_FILE: Final = re.compile(r'\.file\s+(\d+) (?:"([^"]*)" )?"([^"]*)"')
_LOCATION: Final = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")
_CALLER: Final = re.compile(r"@\[ (.+?):(\d+):")


def place_of(source: SourceLine | None) -> Place | None:
    return (PurePath(source.file).name, source.line) if source else None


@dataclass(frozen=True)
class _Instruction:
    kind: Use | str | None = None
    place: Place | None = None
    target: str | None = None  # of a branch
    falls_through: bool = True


class Barriers:
    def __init__(self, assembly: str) -> None:
        dialect = _AMDGCN if ".amdgcn_target" in assembly else _PTX
        kinds = {kind: re.compile(pattern) for kind, pattern in dialect.kinds.items()}
        label, branch = re.compile(dialect.label), re.compile(dialect.branch)
        files = {at: str(PurePath(folder, name)) for at, folder, name in _FILE.findall(assembly)}
        own = {at: PurePath(path).name for at, path in files.items() if not is_tritons(path)}
        self._code: list[_Instruction] = []
        self._labels: dict[str, int] = {}
        callers: dict[str | None, Place | None] = {}
        place: Place | None = None
        is_inline = False
        for line in map(str.strip, assembly.splitlines()):
            if line in ("// begin inline asm", "// end inline asm"):
                is_inline = "begin" in line
            elif match := _LOCATION.match(line):
                if is_inline:  # newer LLVMs add the assembly's own lines to that of the source
                    continue
                file, number, _ = match[1].split()
                frames = [(own.get(file, ""), number), *_CALLER.findall(line)]
                users = [(name, int(at)) for name, at in frames if name in own.values()]
                outer = (match[2] or "0 0").split()
                if outer[0] in own:
                    users.append((own[outer[0]], int(outer[1])))
                place = callers[match[1]] = users[0] if users else callers.get(match[2])
            elif match := label.match(line):
                self._labels[match[1]] = len(self._code)
            elif match := branch.match(line):
                target, is_conditional = match["target"], bool(match["condition"])
                self._code.append(_Instruction(target=target, falls_through=is_conditional))
            else:
                found = (kind for kind, pattern in kinds.items() if pattern.search(line))
                self._code += [_Instruction(kind, place) for kind in found]

    def places(self, barriers: tuple[str, ...]) -> set[Place | None]:
        return {instruction.place for instruction in self._code if instruction.kind in barriers}

    def may_follow(
        self,
        first: tuple[Use, Place | None],
        second: tuple[Use, Place | None],
        barriers: tuple[str, ...],
    ) -> bool:
        """Whether some path leads from the first access to the second without such a barrier."""
        waiting = [
            at + 1
            for at, instruction in enumerate(self._code)
            if (instruction.kind, instruction.place) == first
        ]
        seen: set[int] = set()
        while waiting:
            if (at := waiting.pop()) in seen or at == len(self._code):
                continue
            seen.add(at)
            instruction = self._code[at]
            if (instruction.kind, instruction.place) == second:
                return True
            if instruction.kind in barriers:
                continue
            if instruction.falls_through:
                waiting.append(at + 1)
            if instruction.target:
                waiting.append(self._labels[instruction.target])
        return False
