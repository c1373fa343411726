"""The launches, bytes, FLOPs, allocation and host syncs of each pass of a call.

Bytes model the traffic to device memory, under a cache that serves whatever another program has
already loaded. So a weight that every row reads counts once, and a row that one program reads twice
counts twice.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernelgauge import bridge
from kernelgauge.engines.core.records import Pointer, Survey
from kernelgauge.measure.costs.floor import LeastWork
from kernelgauge.measure.costs.plan import DryRunPlan, Figure
from kernelgauge.measure.costs.resources import MOST_CONFIGS
from kernelgauge.measure.costs.surveys import Surveyor
from kernelgauge.measure.costs.trace import Pass, Tracer
from kernelgauge.model.errors import KernelFault, Unsupported
from kernelgauge.model.gpus import GPUS

# A change of tiling moves the programs that a survey samples, and so its figures, a little.
_ESTIMATE_SLACK = 0.01
# A tensor is reported as read or written repeatedly from this many passes. Anything less is only
# the overlap at the edges of tiles.
_NOTABLE_PASSES = 1.2
_NOTABLE_SHARE = 0.01
_MOST_NAMED = 4


@dataclass
class _Direction:
    """The bytes read, or those written."""

    by_origin: Counter[str] = field(default_factory=Counter)
    by_address: Counter[int] = field(default_factory=Counter)
    # Bytes reached through pointer tables, which usually point to the op's own tensors.
    through_tables: int = 0
    repeats: Counter[str] = field(default_factory=Counter)  # the bytes, by a clause about them

    def add(self, origin: str, address: int | None, size: int) -> None:
        self.by_origin[origin] += size
        if address is None:
            self.through_tables += size
        else:
            self.by_address[address] += size

    def least(self, needed: Mapping[int, int]) -> int:
        """The least possible traffic: each needed tensor once.

        A tensor counts only as far as it was touched, because a gather needs only a part of it.
        """
        touched = (min(size, self.by_address[address]) for address, size in needed.items())
        return sum(touched) + self.through_tables


@dataclass
class _Totals:
    launches: Counter[str] = field(default_factory=Counter)
    read: _Direction = field(default_factory=_Direction)
    written: _Direction = field(default_factory=_Direction)
    requested: Counter[str] = field(default_factory=Counter)
    flops: Counter[str] = field(default_factory=Counter)
    dot_flops: Counter[str] = field(default_factory=Counter)
    dot_bits: int | None = None  # of the narrowest operands
    errors: dict[str, float] = field(default_factory=dict)  # by kernel, as a share of its figures
    exact: bool = True
    blind: set[str] = field(default_factory=set)  # kernels that branch on data they do not have
    complete: bool = True  # False if some launch could not be surveyed

    def add_survey(self, launch: bridge.DryLaunch, survey: Survey) -> None:
        pointers = (arg for arg in launch.args if isinstance(arg, Pointer))
        addresses = {pointer.name: pointer.buffer.address for pointer in pointers}
        for argument, moved in survey.traffic.items():
            for direction, verb, asked, distinct, again in (
                (self.read, "reads", moved.read, moved.distinct_read, moved.reread),
                (self.written, "writes", moved.written, moved.distinct_written, moved.rewritten),
            ):
                passes = asked / max(asked - again, 1)
                size = min(asked, round(distinct * passes))
                direction.add(launch.name, addresses.get(argument), size)
                self.requested[launch.name] += asked
                if passes >= _NOTABLE_PASSES:
                    clause = f"{launch.name} {verb} `{argument}` in {passes:.2g} passes"
                    direction.repeats[clause] += size
        self.flops[launch.name] += survey.flops
        self.dot_flops[launch.name] += survey.dot_flops
        self._note_operands(survey.dot_bits)
        self.errors[launch.name] = max(survey.error, self.errors.get(launch.name, 0))
        self.exact &= survey.exact
        if survey.guessed:
            self.blind.add(launch.name)

    def add_torch_ops(self, traced: Pass) -> None:
        for op in traced.torch_ops:
            self.launches[op.name] += 1
            for direction, moves in ((self.read, op.read), (self.written, op.written)):
                for address, size in moves:
                    direction.add(op.name, address, size)
                    self.requested[op.name] += size
            self.flops[op.name] += op.flops
            self.dot_flops[op.name] += op.dot_flops
            self._note_operands(op.operand_bits if op.dot_flops else None)

    def _note_operands(self, bits: int | None) -> None:
        self.dot_bits = min(filter(None, [bits, self.dot_bits]), default=None)

    def take_best_config(self, other: "_Totals") -> None:
        """Keep each kernel's least figures, since its autotuner may pick either config."""
        for own, theirs in (
            (self.read.by_origin, other.read.by_origin),
            (self.written.by_origin, other.written.by_origin),
            (self.requested, other.requested),
            (self.flops, other.flops),
            (self.dot_flops, other.dot_flops),
        ):
            for name in own.keys() & theirs.keys():
                own[name] = min(own[name], theirs[name])
        for name, error in other.errors.items():
            self.errors[name] = max(error, self.errors.get(name, 0))


@dataclass(frozen=True)
class CallTraffic:
    figures: list[Figure]
    faults: list[KernelFault]
    unchecked: list[str]
    guessed: bool  # the wrapper asked for values, and was given made-up ones
    launched: bool  # whether the call launched any kernel of its own


def measure_traffic(plan: DryRunPlan) -> CallTraffic:
    """Measure the call in a dry run. Raises Unsupported if no dry run is possible."""
    survey = Surveyor()
    totals: defaultdict[str, _Totals] = defaultdict(_Totals)
    faults: list[KernelFault] = []
    unchecked: list[str] = []
    configs = 1

    def on_launch(phase: str, launch: bridge.DryLaunch) -> None:
        nonlocal configs
        configs = max(configs, len(launch.configs))
        if 0 in launch.grid:
            return
        totals[phase].launches[launch.name] += 1
        try:
            totals[phase].add_survey(launch, survey(launch))
        except KernelFault as fault:
            totals[phase].complete = False
            faults.append(fault.with_traceback(None))
        except Unsupported as reason:
            totals[phase].complete = False
            unchecked.append(f"bytes and FLOPs: {reason}")

    tracer = Tracer(plan, on_launch, records=True)
    tracer.trace(warm=True)
    for pick in range(1, min(configs, MOST_CONFIGS)):
        for phase, other in _autotuned_totals(replace(plan, pick=pick), survey).items():
            totals[phase].take_best_config(other)
    guessed = any(traced.guessed for traced in tracer.passes.values())
    figures, launched = [], bool(totals)
    for phase, traced in tracer.passes.items():
        totals[phase].add_torch_ops(traced)
        figures += _counts(phase, traced, totals[phase], guessed)
        if totals[phase].complete:
            figures += _volumes(phase, traced, totals[phase], guessed)
            figures += _floors(phase, traced, totals[phase], guessed, plan.op.gpus or list(GPUS))
    # Made-up values can make a correct kernel fault, so such faults are reported as unchecked.
    if guessed:
        unchecked += [f"bytes and FLOPs, with made-up values: {fault}" for fault in faults]
        faults.clear()
    return CallTraffic(figures, faults[:1], list(dict.fromkeys(unchecked)), guessed, launched)


def _autotuned_totals(plan: DryRunPlan, survey: Surveyor) -> dict[str, _Totals]:
    """The totals of the kernels that have the config `plan.pick`. Faults are left to `check`."""
    totals: defaultdict[str, _Totals] = defaultdict(_Totals)

    def on_launch(phase: str, launch: bridge.DryLaunch) -> None:
        if plan.pick < len(launch.configs) and 0 not in launch.grid:
            totals[phase].add_survey(launch, survey(launch))

    try:
        Tracer(plan, on_launch).trace(warm=True)
    except (Unsupported, KernelFault, *bridge.COMPILE_ERRORS):
        return {}
    return totals


def _listed(items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(items))
    more = f" and {len(distinct) - _MOST_NAMED} more" if len(distinct) > _MOST_NAMED else ""
    return ", ".join(distinct[:_MOST_NAMED]) + more


def _placed(what: str, line: str) -> str:
    return f"{what} at {line}" if line else what


def _wrapper_ops(traced: Pass) -> str:
    largest = sorted(traced.torch_ops, key=lambda op: -sum(size for _, size in op.written))
    return _listed(_placed(op.name, op.line) for op in largest)


def _counts(phase: str, traced: Pass, totals: _Totals, guessed: bool) -> list[Figure]:
    def figure(metric: str, parts: Mapping[str, int], detail: str) -> Figure:
        value = sum(parts.values())
        return Figure(
            phase=phase, metric=metric, value=value, parts=dict(parts), detail=detail,
            estimate=guessed,
        )  # fmt: skip

    doubles = [op for op in traced.torch_ops if op.makes_float64]
    return [
        figure("launches", totals.launches, _wrapper_ops(traced)),
        figure(
            "host_syncs",
            Counter(what for what, _ in traced.syncs),
            _listed(_placed(*sync) for sync in traced.syncs),
        ),
        figure(
            "float64",
            Counter(op.name for op in doubles),
            _listed(_placed(op.name, op.line) for op in doubles),
        ),
        Figure(
            phase=phase,
            metric="peak_allocation",
            value=traced.peak,
            parts=traced.at_peak,
            estimate=guessed,
        ),
    ]


def _volumes(phase: str, traced: Pass, totals: _Totals, guessed: bool) -> list[Figure]:
    estimate = guessed or not totals.exact

    def figure(
        metric: str, parts: Counter[str], least: int | None = None, detail: str = ""
    ) -> Figure:
        return Figure(
            phase=phase,
            metric=metric,
            value=parts.total(),
            worse="neither" if metric == "dot_flops" else "higher",
            estimate=estimate,
            slack=round(_ESTIMATE_SLACK * parts.total()) if estimate else 0,
            error=round(sum(part * totals.errors.get(name, 0) for name, part in parts.items())),
            least=least,
            parts=dict(+parts),
            detail=detail,
        )

    def moved(metric: str, direction: _Direction, needed: Mapping[int, int]) -> Figure:
        notable = _NOTABLE_SHARE * direction.by_origin.total()
        repeats = _listed(text for text, size in direction.repeats.most_common() if size >= notable)
        detail = "; ".join(filter(None, [repeats, _wrapper_ops(traced)]))
        return figure(metric, direction.by_origin, direction.least(needed), detail)

    rough = f"rough, as the work of {_listed(sorted(totals.blind))} depends on values"
    figures = [
        moved("bytes_read", totals.read, traced.sources),
        moved("bytes_written", totals.written, traced.sinks),
        figure("bytes_requested", totals.requested),
        figure("flops", totals.flops, detail=rough if totals.blind else ""),
    ]
    # `dot_flops` is left out when the work was guessed. TFLOP/s and the roofline are derived from
    # it, and must not rest on a guess.
    return figures if guessed or totals.blind else [*figures, figure("dot_flops", totals.dot_flops)]


def _floors(
    phase: str, traced: Pass, totals: _Totals, guessed: bool, cards: Sequence[str]
) -> list[Figure]:
    """The pass's floor on each card. Guessed FLOPs are left out, to keep it a lower bound."""
    is_rough = guessed or bool(totals.blind)
    least = totals.read.least(traced.sources) + totals.written.least(traced.sinks)
    work = LeastWork(least, 0 if is_rough else totals.dot_flops.total(), totals.dot_bits)
    figures = []
    for card in cards:
        gpu = GPUS[card]
        by_products = work.seconds_to_multiply(gpu) > work.seconds_to_move(gpu)
        figures.append(
            Figure(
                phase=phase,
                target=card,
                metric="floor_time",
                value=float(f"{work.floor(gpu):.4g}"),
                worse="neither",
                estimate=is_rough,
                detail="matrix products" if by_products else "memory",
            )
        )
    return figures
