"""Say what may be missing from a declaration, given a mutant that survived it."""

import re
from collections.abc import Mapping, Sequence
from typing import Final

from kernelgauge.tools.mutate.faults import Planted
from kernelgauge.tools.mutate.mutants import Mutant

_GENERAL: Final = {
    Planted.MASK: "No case needs this mask: try sizes with a tail. Another mask may cover it.",
    Planted.BOUND: "No case ends on this bound, unless the element beyond it is masked later.",
    Planted.STRIDE: "No case tells these strides apart: try other layouts, and sizes that differ.",
    Planted.FLOAT_CAST: "Its error is within ordinary rounding: try longer sums, or float32.",
    Planted.INDEX_CAST: "No offset here passes 2**31: add one of `dry_runs` that large.",
    Planted.STORE: "Nothing compared depends on this store: look at `select` and `clobbers`.",
    Planted.BARRIER: "No case has two threads meet across this barrier: try wider rows.",
}
_OTHERWISE: Final = "No compared value depends on this: try wider ranges of sizes and values."


def for_unreached(options: Sequence[str]) -> str:
    if options:
        return f"No case reaches this line. The declaration never varies {', '.join(options)}."
    return "No case reaches this line: widen `params`, or add one of `cases` that does."


def for_survivor(mutant: Mutant, launches: Sequence[Mapping[str, int]]) -> str:
    """`launches` has the integer arguments of each launch of the mutant's kernels."""

    def values(name: str) -> set[int | None]:
        return {launch.get(name) for launch in launches}

    if found := re.search(r"program_id\((?:axis=)?(\d)\)", mutant.before):
        if values(f"num_programs({found[1]})") == {1}:
            return f"Every launch has one program along axis {found[1]}: try larger sizes."
    if mutant.fault is Planted.STRIDE and launches:
        if all(launch.get(mutant.before, 0) == launch.get(mutant.after, 1) for launch in launches):
            return f"`{mutant.before}` and `{mutant.after}` are equal in every case."
    hint = _GENERAL.get(mutant.fault, _OTHERWISE)
    constant = {name: seen for name in sorted(mutant.names) if len(seen := values(name)) == 1}
    facts = [
        f"`{name}` is always {value}" for name, [value] in constant.items() if value is not None
    ]
    return f"{hint} Here {' and '.join(facts)}." if facts else hint
