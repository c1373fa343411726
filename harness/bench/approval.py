"""What the check of a subject has shown, in a form that a timed call can be held to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Final

from kernelgauge import bridge
from kernelgauge.bench.sketch import Sketch
from kernelgauge.model.op import without_addresses
from kernelgauge.model.tree import GRAD

# No rounding moves a result by this share of its norm. A few sums that cancel can come close.
_GROSS: Final = 0.1
_GROSS_AMONG_FEW: Final = 0.5
_FEW_ELEMENTS: Final = 64
_ROUNDINGS_IN_A_REPEAT: Final = 8  # what another order of atomic additions may cost
_SAME_VALUES: Final = 1e-12  # the projections of equal tensors may be summed in another order


@dataclass(frozen=True)
class Variant:
    """One way in which a Triton kernel was launched."""

    kernel: str
    config: str | None  # the label of an autotuner's config, which is the same at every size
    constants: frozenset[str]  # stand for the config where no autotuner is known

    def __str__(self) -> str:
        settings = self.config or ", ".join(sorted(self.constants))
        return f"{self.kernel} with {settings}" if settings else self.kernel


def variants_of(launches: Iterable[bridge.Launch]) -> frozenset[Variant]:
    found = set()
    for launch in launches:
        constants = () if launch.config else launch.constants.items()
        labels = frozenset(without_addresses(f"{name}={value}") for name, value in constants)
        found.add(Variant(launch.kernel, launch.config, labels))
    return frozenset(found)


@dataclass(frozen=True)
class CallSketch:
    """A summary of one call on the timed inputs, forward and backward."""

    inputs: Mapping[str, Sketch]
    outputs: Mapping[str, Sketch]
    variants: frozenset[Variant] = frozenset()
    erratic: frozenset[str] = frozenset()  # the outputs that change from call to call

    @property
    def has_backward(self) -> bool:
        return any(name.endswith(GRAD) for name in self.outputs)

    def _distances(self, other: "CallSketch") -> dict[str, float]:
        return {
            name: sketch.distance(other.outputs[name])
            for name, sketch in self.outputs.items()
            if name in other.outputs
        }

    def has_inputs_of(self, other: "CallSketch") -> bool:
        """Whether both calls had the same inputs. A builder may use an unseeded generator."""
        return self.inputs.keys() == other.inputs.keys() and all(
            sketch.distance(other.inputs[name]) <= max(sketch.rounding, _SAME_VALUES)
            for name, sketch in self.inputs.items()
        )

    def matches(self, other: "CallSketch") -> bool:
        """Whether each of its outputs is within a rounding of the other call's."""
        distances = self._distances(other)
        return distances.keys() == self.outputs.keys() and all(
            distances[name] <= max(sketch.rounding, _SAME_VALUES)
            for name, sketch in self.outputs.items()
        )

    def varying_in(self, repeat: "CallSketch") -> frozenset[str]:
        """The outputs that differ in a repeat, and so cannot be compared with a later call's."""
        return frozenset(
            name
            for name, distance in self._distances(repeat).items()
            if distance > max(_ROUNDINGS_IN_A_REPEAT * self.outputs[name].rounding, _SAME_VALUES)
        )

    def far_from(self, other: "CallSketch") -> list[str]:
        """The outputs that differ by more than any rounding explains."""
        names = []
        for name, distance in self._distances(other).items():
            is_small = self.outputs[name].elements < _FEW_ELEMENTS
            if distance > (_GROSS_AMONG_FEW if is_small else _GROSS) and name not in other.erratic:
                names.append(name)
        return names


@dataclass(frozen=True)
class Approval:
    """The calls of one subject at one workload that have been judged correct."""

    trials: frozenset[frozenset[Variant]]  # the launches of each call whose values were judged
    checked: CallSketch | None  # a call in the checking process, with each first autotune config
    timed: tuple[CallSketch, ...] = ()  # calls of earlier timing processes, which were judged there

    def with_trials(self, trials: Iterable[frozenset[Variant]]) -> "Approval":
        return replace(self, trials=self.trials.union(trials))

    def covers(self, call: CallSketch) -> bool:
        """Whether the call's configs were judged together, and it gave what a judged call gave."""
        if any(call.variants == known.variants and call.matches(known) for known in self.timed):
            return True
        tuned = {variant for variant in call.variants if variant.config}
        if self.unjudged(call) or not any(tuned <= trial for trial in self.trials):
            return False
        return self.checked is not None and call.matches(self.checked)

    def unjudged(self, call: CallSketch) -> list[Variant]:
        """The call's launches whose config no judged call has used."""
        return sorted((item for item in call.variants if not self._is_judged(item)), key=str)

    def _is_judged(self, variant: Variant) -> bool:
        judged = [item for trial in self.trials for item in trial if item.kernel == variant.kernel]
        if variant.config:
            return variant in judged
        # Constexprs may depend on the sizes, which are smaller in a slice. So a judged launch needs
        # to match only the constexprs that differ from those of the checked call.
        usual = self.checked.variants if self.checked else frozenset()
        if variant in usual:
            return True
        chosen = variant.constants.difference(
            *(item.constants for item in usual if item.kernel == variant.kernel)
        )
        return any(chosen <= item.constants for item in judged)
