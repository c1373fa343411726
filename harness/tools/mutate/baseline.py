"""Check an op with no mutation, and record its cases and the lines that each one reaches."""

import contextlib
import hashlib
import inspect
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from kernelgauge.check.results import DtypeResult
from kernelgauge.check.search import Search
from kernelgauge.check.settings import CheckSettings
from kernelgauge.generate.copies import raw_bytes
from kernelgauge.model.case import Case, Sample
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.op import Op
from kernelgauge.trial.records import Trial
from kernelgauge.trial.triage import triage


@dataclass(frozen=True)
class Passed:
    """A case that the unmutated kernel gets right."""

    source: Case | Sample
    reached: frozenset[SourceLine] | None  # None if not known, as for a guarantee's runs
    seconds: float
    is_dry: bool
    bits: bytes | None  # a digest of the outputs, if they are all that the reference judges


def bits_of(trial: Trial) -> bytes:
    digest = hashlib.sha256()
    for name, value in (item for step in trial.outputs.values for item in step.items()):
        if isinstance(value, torch.Tensor):
            digest.update(f"{name} {value.dtype} {value.shape}".encode())
            dense = value.clone(memory_format=torch.contiguous_format)
            digest.update(raw_bytes(dense).numpy().data)
        else:
            digest.update(f"{name} {value!r}".encode())
    return digest.digest()


class Baseline:
    def __init__(self, op: Op, settings: CheckSettings, beat: Callable[[], None]) -> None:
        self.op = op
        self.cases: list[Passed] = []
        self.compiled: set[SourceLine] = set()
        self.reached: set[SourceLine] = set()
        # By line: the values that the integer arguments had in the launches that compiled it.
        self._launches: dict[frozenset[SourceLine], set[tuple[tuple[str, int], ...]]]
        self._launches = defaultdict(set)
        self._options: dict[str, set[str]] = defaultdict(set)
        self._clock = time.monotonic()
        self.parts: list[DtypeResult] = []
        by_dtype = []
        for at, dtype in enumerate(op.dtypes):
            own = replace(
                settings, is_first_search=at == 0, probes=False, goes_on=False, workloads=False
            )
            self.parts.append(Search(op, dtype, own, lambda _: beat(), self._add).run())
            by_dtype.append(self.cases)
            self.cases = []
            if self.parts[-1].failures or self.parts[-1].error:
                break
        # A narrowed cast shows in one dtype alone, so the dtypes take turns.
        self.cases = list(filter(None, itertools.chain(*itertools.zip_longest(*by_dtype))))

    def _add(self, trial: Trial, can_build: bool) -> None:
        started, self._clock = self._clock, time.monotonic()
        sample = trial.sample
        if (
            trial.unchecked
            or trial.kernel.crashed
            or trial.guarantee_untested
            or triage(self.op, trial).new
        ):
            return
        reached = frozenset().union(*(launch.lines_reached for launch in trial.kernel.launches))
        is_plain = bool(sample.steps) and not sample.case.guarantee
        source = sample.case if can_build or not is_plain else sample
        seconds = self._clock - started
        bits = bits_of(trial) if is_plain and not trial.findings else None
        self.cases.append(
            Passed(source, reached if is_plain else None, seconds, not sample.steps, bits)
        )
        self.reached |= reached
        for launch in trial.kernel.launches:
            self.compiled |= launch.lines
            grid = {f"num_programs({axis})": count for axis, count in enumerate(launch.grid)}
            self._launches[launch.lines].add(tuple((launch.integers | grid).items()))
        inputs = sample.steps[0] if sample.steps else {}
        for name, value in inputs.items():
            is_option = isinstance(value, bool | str | None)
            self._options[name].add(repr(value) if is_option else "given")

    def integers_at(self, lines: frozenset[SourceLine]) -> list[dict[str, int]]:
        """The integer arguments and the grid of each launch that has any of these lines."""
        found = (seen for own, seen in self._launches.items() if not own.isdisjoint(lines))
        return [dict(integers) for seen in found for integers in seen]

    def unvaried_options(self) -> list[str]:
        """The flags, modes and optional inputs of the op's function that have one value only."""
        defaults = {}
        with contextlib.suppress(TypeError, ValueError):  # native code has no signature
            parameters = inspect.signature(self.op.kernel).parameters
            defaults = {name: parameter.default for name, parameter in parameters.items()}
        optional = {
            k for k, v in defaults.items() if isinstance(v, bool | str | torch.dtype | None)
        }
        optional |= {name for name, seen in self._options.items() if seen != {"given"}}
        return sorted(name for name in optional if len(self._options.get(name, ())) <= 1)
