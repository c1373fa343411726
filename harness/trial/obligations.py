"""A pass is earned: an op passes only once each of its obligations is met by evidence.

Every entry point states what its pass claims, gathers a ledger, and asks `left_open`. An op with no
finding and an open obligation is `unchecked`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import torch

from kernelgauge.judge.evidence import family
from kernelgauge.judge.planted import Plant
from kernelgauge.model.case import Case
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.model.op import dtype_name
from kernelgauge.model.tree import GRAD, is_under
from kernelgauge.trial.ledger import Ledger, label_of

NOT_REACHED: Final = "the small cases could not all be checked"
_OUTPUTS: Final = "outputs"
_MOST_NAMES: Final = 6


@dataclass(frozen=True)
class Claim:
    """What a pass stands for."""

    dtype: torch.dtype
    cases: bool = True  # each output of the cases is right, and their calls kept to their memory
    search: bool = False  # the declared ranges were searched
    guarantees: Sequence[Guarantee] = ()
    workloads: Sequence[Case] = ()  # the values are right at these
    dry_runs: Sequence[Case] = ()  # the addresses and grids of its launches are, at these
    # A kernel that does nothing would fail some case. A replay or a slice need not show that, since
    # it is one case of an op that is searched elsewhere.
    does_work: bool = True
    output: str | None = None  # the only output that it is about


def left_open(claim: Claim, ledger: Ledger, beside: Ledger | None = None) -> list[str]:
    """One sentence for each obligation that the evidence does not meet.

    `beside` has the emulator's trials of the cases that a GPU ran.
    """
    sentences = [*ledger.gaps, *_search(claim, ledger)]
    for_either = open_for_either_engine(claim, ledger)
    if sentences and not ledger.cases:
        for_either.pop(_OUTPUTS, None)
    met_beside = set()
    if beside and not beside.gaps:
        topics = open_for_either_engine(claim, beside)
        met_beside = {topic for topic, still_open in topics.items() if not still_open}
    for topic, own in for_either.items():
        if topic not in met_beside:
            sentences += own
    for label in map(label_of, claim.workloads):
        if label not in ledger.blunt_workloads:
            sentences += _workload(label, ledger)
    for label in map(label_of, claim.dry_runs):
        if ledger.lacks_dry_run:
            sentences.append(f"the workload {label} had no dry run: its kernels' engine has none")
        elif ledger.allows_dry_run and label not in ledger.dry_runs:
            sentences.append(f"the workload {label} had no dry run")
    return list(dict.fromkeys(sentences))


def open_for_either_engine(claim: Claim, ledger: Ledger) -> dict[str, list[str]]:
    """By topic, the obligations that the GPU's evidence or the emulator's may meet.

    A topic that is met has no sentences. The search and the run of each workload are not among
    them, since each engine must make its own.
    """
    topics: dict[str, list[str]] = {}
    if claim.cases:
        topics[_OUTPUTS] = list(_outputs(claim, ledger))
        if ledger.cases:
            topics["memory"] = list(_memory(ledger))
    for guarantee in claim.guarantees:
        untested = f"no case could put the guarantee {guarantee} to the test"
        topics[guarantee] = [] if guarantee in ledger.guarantees else [untested]
    for label in map(label_of, claim.workloads):
        if label in ledger.blunt_workloads or not _workload(label, ledger):
            topics[f"workload {label}"] = _workload(label, ledger)
    return topics


def _workload(label: str, ledger: Ledger) -> list[str]:
    reasons = ledger.workloads.get(label, [NOT_REACHED])
    return [f"the values at the workload {label} were not judged: {reason}" for reason in reasons]


def _search(claim: Claim, ledger: Ledger) -> Iterator[str]:
    if claim.search and not ledger.search_is_complete and ledger.cases:
        count = f"{ledger.cases} case" if ledger.cases == 1 else f"{ledger.cases} cases"
        yield f"the time budget cut the search in {dtype_name(claim.dtype)} short, after {count}"
    for rule in ledger.op.known:
        if rule in ledger.assumed and rule in ledger.survived:
            yield (
                "after several crashes or hangs, the other cases that their kg.known covers were "
                f"not run, though not all of them fail. Give it a narrower `when`: {rule.reason}"
            )


def _outputs(claim: Claim, ledger: Ledger) -> Iterator[str]:
    evidence, dtype = ledger.evidence, dtype_name(claim.dtype)
    owed = evidence.owed
    if claim.output is not None and family(claim.output) in owed:
        owed = frozenset([family(claim.output)])
    if not ledger.cases:
        yield "no case was run"
    elif claim.does_work and (reason := _lack_of_work(ledger, dtype)):
        yield reason
        owed &= evidence.obstacles.keys()

    for name in sorted(owed & evidence.obstacles.keys()):
        yield f"{name} cannot be compared: {evidence.obstacles[name]}"
    # The outputs that are not shown to be checked, by the largest planted error that passed.
    blunt: dict[Plant | None, list[str]] = {}
    for name in sorted(owed - evidence.obstacles.keys()):
        caught = {plant for output, plant in evidence.caught if output == name}
        missed = {plant for output, plant in evidence.missed if output == name} - caught
        if caught:
            missed.discard(Plant.OFFSET)
        if missed or not caught:
            largest_missed = next((plant for plant in Plant if plant in missed), None)
            blunt.setdefault(largest_missed, []).append(name)
    for plant, names in blunt.items():
        if plant is None:
            yield f"no case compared {listed(names)} in {dtype}"
        else:
            yield f"{plant} would pass for {listed(names)} in {dtype}"


def _lack_of_work(ledger: Ledger, dtype: str) -> str | None:
    """Why the cases cannot tell the op from one that does nothing, if they cannot."""
    op, evidence = ledger.op, ledger.evidence
    if ledger.rejected == ledger.cases:
        return "every case was one that the kernel must reject"
    if not evidence.owed:
        ran = ledger.cases - ledger.rejected - ledger.stopped - ledger.empty
        if evidence.known_wrong or (ledger.stopped and not ran):
            return None
        return "nothing was compared: the op gave no elements. An in-place op needs `mutates`"
    if evidence.owed <= evidence.obstacles.keys():
        return None
    for name, plant in evidence.caught:
        is_mutated = not name.endswith(GRAD) and any(
            is_under(name, family(root)) for root in op.mutates
        )
        if plant is (Plant.UNCHANGED if is_mutated else Plant.ZEROS):
            return None
    idle = ", or one that does nothing," if op.mutates else ""
    return f"a kernel that gives zeros{idle} would pass every case in {dtype}"


def _memory(ledger: Ledger) -> Iterator[str]:
    if ledger.unguarded:
        yield (
            "a stray access of its native code would go unseen: its tensors cannot have guard "
            "bands, since it resizes their storage or captures a graph"
        )


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
