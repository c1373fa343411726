"""Trace a wrong result to its source line, by watching and changing the kernel's exact run."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Final, NamedTuple

import numpy as np
import torch

from kernelgauge.engines.core.rounders import WatchingRounder
from kernelgauge.engines.core.sites import Rounded, Rounder, RoundingSite
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.diagnosis.explain import common_factor
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.numerics import distance, rms
from kernelgauge.judge.oracle.rounders import SomeRoundings, rounded
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.judge.outputs import numbers_of
from kernelgauge.judge.precision.errors import DOUBLES, Roundings, Sort, least_error
from kernelgauge.judge.result_sizes import ResultSizes
from kernelgauge.judge.runs import ExactRun
from kernelgauge.model.findings import Cause, SourceLine

_MOST_SUSPECTS: Final = 8  # lines with a NaN or an infinity, each of which costs a run to rule out
_EXPLAINS: Final = 0.25  # of the actual error, which the roundings must make to be its cause
_SAMPLES: Final = (None, 1, 2, 3, 4, 5, 6, 7)  # seeds: an unstable formula may be lucky in one
_HUGE: Final = 1e30
_SMALL: Final = 1e-2  # a difference up to this share of the result may be an approximation
_TINY: Final = 1e-4  # as a cut-off leaves in the few elements beyond it
_ADVICE: Final = {
    Rounded.ACCUMULATOR: "accumulates in {format}: keep the sum in float32, and round it once",
    Rounded.OPERAND: "multiplies in {format}: use wider operands (input_precision='ieee' for "
    "float32), or declare kg.tol(precision='{format}')",
    Rounded.CONSTANT: "has a constant in {format}: compute in float32 there",
}
_NARROW_ADVICE: Final = "rounds to {format}, which matters later: keep that value in float32"
_UNSTABLE_ADVICE: Final = "rounds to float32, and the formula amplifies that: use a stabler one"


class _EverySite:
    """Switches every rounding on, and notes the sites in the order in which they come."""

    def __init__(self) -> None:
        self.met: dict[RoundingSite, None] = {}

    def __call__(self, site: RoundingSite) -> bool:
        self.met[site] = None
        return True


class _GuiltyStore(NamedTuple):
    """The store that last wrote one element."""

    launch: int  # its index among the run's
    source: SourceLine | None
    program: int


class Diagnosis:
    """Traces the failure of one output. `exact` holds its values in the exact run."""

    def __init__(self, runs: ExactRuns, step: int, name: str, exact: torch.Tensor) -> None:
        self._runs, self._step, self._name, self._exact = runs, step, name, exact

    def _attempt(self, rounder: Rounder | None) -> tuple[ExactRun | None, torch.Tensor]:
        """A run that fails gives the exact values: a diagnosis must never lose the finding."""
        with contextlib.suppress(Exception):
            run = self._runs.run(rounder, locates=True)
            if (values := numbers_of(run.steps, self._step, self._name, self._exact)) is not None:
                return run, values
        return None, self._exact

    def of_logic(self, exact: Comparison, comparison: Comparison, sizes: ResultSizes) -> Comparison:
        """Trace a failure of the `exact` run.

        The report shows the kernel's real output if that fails too, since a user can see it.
        """
        shown = replace(comparison, cause=Cause.LOGIC) if comparison.margin > 1 else exact
        source, writer = self._writer(exact.wrong)
        diagnosis = writer if shown is exact else f"It is wrong in float64 too. {writer}".strip()
        share = _approximation(exact, sizes.approximation_unit(self._step, self._name))
        return replace(shown, diagnosis=diagnosis, source=source, approximates=share)

    def of_rounding(self, comparison: Comparison, bits: int, sizes: ResultSizes) -> Comparison:
        """Trace a failure of a result whose logic has passed, to the rounding that costs most."""
        wrong = comparison.wrong
        if not comparison.actual[wrong].isfinite().all():
            return self.of_non_finite(comparison)
        if (
            not comparison.expected[wrong].isfinite().all()
        ):  # The kernel has lost a NaN or an infinity.
            source, writer = self._writer(wrong)
            return replace(comparison, diagnosis=writer, source=source)
        actual = rms(distance(comparison.actual, comparison.expected)[wrong])
        if rms(distance(self._exact, comparison.expected)[wrong]) > (1 - _EXPLAINS) * actual:
            source, writer = self._writer(wrong)
            diagnosis = f"It is wrong in float64 too. {writer}".strip()
            unit = sizes.approximation_unit(self._step, self._name)
            share = _approximation(replace(comparison, actual=self._exact), unit)
            comparison = replace(comparison, cause=Cause.LOGIC, approximates=share)
            return replace(comparison, diagnosis=diagnosis, source=source)

        def error_of(seed: int | None, on: Callable[[RoundingSite], bool]) -> float:
            return rms(distance(self._attempt(SomeRoundings(on, seed))[1], self._exact)[wrong])

        every_site = _EverySite()
        for seed in _SAMPLES:
            error_with = partial(error_of, seed)
            whole = error_with(every_site)
            if every_site.met and whole > _EXPLAINS * actual:
                break
        else:  # Rounding is not the cause. It may be state that an earlier call left.
            return comparison
        met = every_site.met
        unusual = [site for site in met if not Roundings(Sort.ORDINARY, bits)(site)]
        is_unusual = unusual and error_with(unusual.__contains__) > _EXPLAINS * whole
        site = _largest(unusual if is_unusual else list(met), error_with)
        own = error_with(lambda other: other == site)
        share = own**2 / max(own**2 + error_with(lambda other: other != site) ** 2, 1e-300)
        least = rms(least_error(comparison.expected, comparison.dtype)[wrong])
        times = f"{actual / least:,.0f}" if actual < 1e9 * least else f"{actual / least:.0e}"
        diagnosis = (
            f"It is right in float64, so this is rounding: {times} times the error "
            f"of rounding once. {share:.0%} of that is from {_place(site)}, which {_advice(site)}."
        )
        return replace(comparison, cause=Cause.ROUNDING, diagnosis=diagnosis, source=site.source)

    def avoidable_rounding(
        self, comparison: Comparison, bits: int
    ) -> tuple[str, SourceLine] | None:
        """A sentence on the narrow rounding that doubles the error of a pass, and its line."""
        unit = comparison.allowed.clamp(min=1e-300)
        least = rms(least_error(comparison.expected, comparison.dtype) / unit)

        def error_with(on: Callable[[RoundingSite], bool]) -> float:
            return rms(distance(self._attempt(SomeRoundings(on))[1], self._exact) / unit)

        every_site = _EverySite()
        whole, met = error_with(every_site), every_site.met
        is_unavoidable = Roundings(Sort.UNAVOIDABLE, bits)
        if not (suspects := [site for site in met if site.source and not is_unavoidable(site)]):
            return None
        site = _largest(suspects, error_with)
        # A line may round more than once, as a product and a sum in a narrow type do.
        without = error_with(lambda other: other.source != site.source or is_unavoidable(other))
        times = whole / max(without, least, 1e-300)
        if times < DOUBLES or site.source is None:
            return None
        said = f"{self._name} has {times:,.1f} times the error that it would have without"
        return f"{said} {site.source}, which {_advice(site)}.", site.source

    def of_non_finite(self, comparison: Comparison) -> Comparison:
        """Trace a NaN or an infinity in the result to the line that first makes it."""
        lost = comparison.wrong & ~comparison.actual.isfinite()
        in_float64 = not self._exact[lost].isfinite().all()
        wanted = np.isnan if comparison.actual[lost].isnan().any() else np.isinf
        suspects: dict[RoundingSite, None] = {}
        overflows: list[RoundingSite] = []

        def watch(site: RoundingSite, x: np.ndarray) -> np.ndarray:
            short = rounded(site, x)
            is_overflow = np.isinf(short) & np.isfinite(x)
            if is_overflow.any():
                overflows.append(site)
            if (is_overflow if wanted is np.isinf and not in_float64 else wanted(short)).any():
                suspects[site] = None
            return short

        def is_origin(suspect: RoundingSite) -> bool:
            """Whether the result becomes finite if that site gives finite values instead.

            Lanes that are masked off hold NaN too, and a running maximum starts as -inf, but an
            ordinary number or a huge one in their place changes nothing.
            """

            def made_finite(site: RoundingSite, x: np.ndarray) -> np.ndarray:
                short = x if in_float64 else rounded(site, x)
                if site != suspect:
                    return short
                finite = np.where(np.isfinite(x), x, np.copysign(_HUGE, x))
                return np.where(wanted(short), 1.0 if wanted is np.isnan else finite, short)

            usually = SomeRoundings(lambda _: not in_float64)
            run, values = self._attempt(WatchingRounder(made_finite, usually))
            return run is not None and not wanted(values[lost].numpy()).all()

        _, watched = self._attempt(WatchingRounder(watch, SomeRoundings(lambda _: True)))
        if watched[lost].isfinite().all() and not in_float64:
            return comparison
        origin = next(filter(is_origin, list(suspects)[:_MOST_SUSPECTS]), None)
        said = ["It is not finite in float64 either." if in_float64 else "It is finite in float64."]
        if origin is not None:
            what = "NaN" if wanted is np.isnan else "infinity"
            said.append(f"The {what} first appears at {_place(origin)}.")
        if overflows and not in_float64:
            # The narrowest is to blame: a sigmoid overflows float32 on purpose.
            origin = min(overflows, key=lambda site: site.bits)
            said.append(f"A value overflows {origin.format} at {_place(origin)}.")
        cause = Cause.LOGIC if in_float64 else Cause.ROUNDING
        source = origin.source if origin else None
        return replace(comparison, cause=cause, diagnosis=" ".join(said), source=source)

    def _writer(self, wrong: torch.Tensor) -> tuple[SourceLine | None, str]:
        """The store that last wrote most of the wrong elements, if a launch wrote them."""
        run, _ = self._attempt(None)
        live = run.steps[self._step - 1].live[self._name] if run else None
        if run is None or live is None or live.layout != torch.strided:
            return None, ""
        storage = live.untyped_storage()
        places = torch.arange(storage.nbytes() // live.element_size())
        places = places.as_strided(live.shape, live.stride(), live.storage_offset())
        if live.is_complex():
            return None, ""
        wanted = places.flatten()[wrong.reshape(live.numel(), -1).any(1)].numpy()
        writers: dict[int, _GuiltyStore] = {}
        launches = run.stores
        for index, launch in enumerate(launches):
            for store in launch.stores:
                if store.address != storage.data_ptr():
                    continue
                elements = store.starts[:, None] + np.arange(store.length)
                for row, column in zip(*np.isin(elements, wanted).nonzero(), strict=True):
                    program = int(store.programs[row])
                    writers[elements[row, column]] = _GuiltyStore(index, store.source, program)
        if not writers:
            return None, ""
        lines = Counter((writer.launch, writer.source) for writer in writers.values())
        [((index, source), count)] = lines.most_common(1)
        launch = launches[index]
        programs = sorted(
            {
                writer.program
                for writer in writers.values()
                if (writer.launch, writer.source) == (index, source)
            }
        )
        first, last = (
            tuple(map(int, np.unravel_index(at, launch.grid, order="F")))
            for at in (programs[0], programs[-1])
        )
        who = f"{launch.unit} {first}"
        if len(programs) > 1:
            who = f"{len(programs)} {launch.unit}s, {first} to {last},"
        which = "They were" if count == len(wanted) else f"{count:,} of them were"
        place = f"{launch.kernel} (launch {index + 1} of {len(launches)})"
        return source, f"{which} stored at {source} by {who} of {place}."


def _largest(
    suspects: list[RoundingSite], error_with: Callable[[Callable[[RoundingSite], bool]], float]
) -> RoundingSite:
    """Independent errors add in quadrature, so the half with the larger error has the site."""
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = max(halves, key=lambda half: error_with(half.__contains__))
    return suspects[0]


def _advice(site: RoundingSite) -> str:
    if site.format == "float32":
        return _UNSTABLE_ADVICE
    return _ADVICE.get(site.rounded, _NARROW_ADVICE).format(format=site.format)


def _place(site: RoundingSite) -> str:
    return str(site.source or "a scalar argument or one of autograd's own formulas")


def _approximation(exact: Comparison, unit: torch.Tensor) -> float:
    """The `approximates` that would cover the difference, or 0 if it looks like no approximation.

    An approximation leaves small differences in most elements, or tiny ones in a few.
    """
    wrong = exact.wrong
    if exact.dtype not in WIDER or common_factor(exact.actual[wrong], exact.expected[wrong]):
        return 0.0
    share = float((distance(exact.actual, exact.expected) / unit)[wrong].max())
    return share if share <= (_SMALL if wrong.double().mean() >= 0.5 else _TINY) else 0.0
