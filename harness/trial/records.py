"""What a check is given, and what a trial comes to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from kernelgauge import bridge
from kernelgauge.call import mutated
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.comparison import Comparison
from kernelgauge.judge.evidence import Evidence
from kernelgauge.judge.judgement import Judgement, KernelOutput, LaunchFacts
from kernelgauge.judge.logic.derivatives import Derivatives
from kernelgauge.judge.numerics import coarseness
from kernelgauge.judge.outputs import Outputs, alike_in_shape
from kernelgauge.judge.planted import Plant
from kernelgauge.model.case import Sample
from kernelgauge.model.findings import Finding
from kernelgauge.model.op import Op
from kernelgauge.model.tree import RESULT, is_under
from kernelgauge.trial.platform import Platform


def block_sizes(launches: Iterable[bridge.Launch]) -> set[int]:
    """The compile-time integers of the launches, among which are the sizes of their blocks."""
    constants = (value for launch in launches for value in launch.constants.values())
    return {value for value in constants if type(value) is int and value > 1}


def launch_facts(launches: Sequence[bridge.Launch]) -> LaunchFacts:
    lines = frozenset(line for launch in launches for line in launch.modelled_dots)
    return LaunchFacts(has_launches=bool(launches), modelled_dots=lines)


@dataclass
class SearchMemory:
    """What one check has worked out about an op in one dtype, so that later trials need not."""

    launches_change_nothing: bool | None = None  # see `checks/decoy.py`


@dataclass(frozen=True)
class CallRecord:
    """One call of the kernel whose forward pass returned. Every check takes one."""

    op: Op
    platform: Platform
    sample: Sample
    step: int  # from 1
    outputs: Outputs  # with no gradients if the backward pass raised
    earlier: Outputs | None  # of the call that was made first, for a `second_call` case
    judgement: Judgement | None  # None if the op has no reference
    derivatives: Derivatives | None  # With no reference, it judges the first step's gradients.
    backward_ended: bool  # The backward pass returned, or there was none.
    launches: tuple[bridge.Launch, ...]  # of the trial so far
    forward_launches: int  # in the first step
    expects_launch: bool  # other cases of the op launch a Triton kernel
    search_memory: SearchMemory

    @property
    def before(self) -> dict[str, Any]:
        """The inputs as they were built, which no kernel has seen."""
        return self.sample.steps[self.step - 1]

    @cached_property
    def mutated_before(self) -> dict[str, torch.Tensor]:
        """The tensors of the `mutates` inputs, as they were built."""
        return tensors(mutated(self.op, self.before))

    @property
    def reference(self) -> Outputs | None:
        """What the reference gave as it is."""
        return self.judgement.expectation.reference[self.step - 1] if self.judgement else None

    @property
    def oracle(self) -> Outputs | None:
        """What the reference gave in float64."""
        return self.judgement.expectation.in_float64[self.step - 1] if self.judgement else None

    @cached_property
    def is_empty(self) -> bool:
        """Whether there is no result, or an input or a result has no elements."""
        results = tensors(self.outputs.values).values()
        return not (results and all(t.numel() for t in (*tensors(self.before).values(), *results)))

    def expected_names(self, expected: Outputs) -> list[str]:
        """The outputs that the kernel must have. An in-place op may return None on either side."""
        state = {id(leaf) for name, leaf in expected.live.items() if not is_under(name, RESULT)}
        optional = bool(self.op.mutates) and self.outputs.result is None
        return [
            name
            for name, leaf in expected.live.items()
            if not (optional and is_under(name, RESULT) and id(leaf) in state)
        ]

    @cached_property
    def unwritten(self) -> dict[str, torch.Tensor]:
        """For each output that has any, a mask of the elements that only the reference wrote."""
        masks = {}
        for name, values in tensors(self.outputs.values).items():
            mask = bridge.unwritten(values)
            theirs = self.reference.values.get(name) if self.reference else None
            if mask is not None and isinstance(theirs, torch.Tensor) and theirs.shape == mask.shape:
                also = bridge.unwritten(theirs)
                mask = mask if also is None else mask & ~also
            if mask is not None and mask.any():
                masks[name] = mask
        return masks

    @cached_property
    def _paired(self) -> dict[str, KernelOutput]:
        """Each output whose elements pair up with the oracle's."""
        oracle, reference, values = self.oracle, self.reference, self.outputs.values
        if oracle is None or reference is None:
            return {}
        # Gradients say nothing if a result could not take the upstream gradient that it was due.
        due = [name for name in oracle.upstream if name in self.expected_names(oracle)]
        differentiated = all(_pair_up(values.get(name), oracle.values[name]) for name in due)
        dtypes = [(values[name].dtype, oracle.live[name].dtype) for name in due if differentiated]
        slack = max((coarseness(*pair) for pair in dtypes), default=1.0)
        found, launches = {}, launch_facts(self.launches)
        for name in self.expected_names(oracle):
            actual, is_gradient = values.get(name), name in oracle.gradients
            if not _pair_up(actual, oracle.values[name]) or (is_gradient and not differentiated):
                continue
            assert actual is not None
            if name in self.unwritten:  # those are reported as such; the others are still judged
                right = reference.values[name].reshape(actual.shape).to(actual)
                actual = torch.where(self.unwritten[name], right, actual)
            if actual.numel():
                factor = slack if is_gradient else 1.0
                found[name] = KernelOutput(self.step, name, actual, factor, launches)
        return found

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        """Each output beside the oracle's, wherever their elements can be paired up."""
        if self.judgement is None:
            return {}
        return {name: self.judgement.compare(output) for name, output in self._paired.items()}

    def rejects(self, name: str, plant: Plant, before: torch.Tensor | None) -> bool:
        """Whether one of the `comparisons` fails once that error is planted in its output."""
        assert self.judgement is not None
        return self.judgement.rejects(self._paired[name], plant, before)


def _pair_up(actual: Any, expected: Any) -> bool:
    both = isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)
    return both and alike_in_shape(actual, expected) and not actual.is_meta


@dataclass(frozen=True)
class ReferenceWork:
    """How much the reference computed. A search sizes its budget and its values by this."""

    operators: int = 0  # torch operators
    elements: int = 0  # elements that those operators produced
    products: int = 0  # matrix products among the operators, in one step


@dataclass(frozen=True)
class KernelOutcome:
    """What happened when the kernel was called."""

    called: bool = False  # It was given the sample's tensors, and did not crash.
    crashed: bool = False  # It killed its process, lost the CUDA context or timed out.
    crash_is_assumed: bool = False  # It was not run, since the case matches a known crash.
    error: BaseException | None = None  # what it raised
    wrote_into_band: bool = False
    launches: tuple[bridge.Launch, ...] = ()
    forward_launches: int = 0  # in the first step
    decisions: tuple[bridge.Decision, ...] = ()  # of the autotuners


@dataclass(frozen=True)
class CheckedOutputs:
    """The kernel's outputs, and what the checks learned about them besides their findings."""

    values: tuple[Mapping[str, Any], ...] = ()  # the outputs of each step
    is_empty: bool = False  # see `CallRecord.is_empty`
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)  # of the last step
    mismatches: Mapping[Finding, Comparison] = field(default_factory=dict)
    warnings: tuple[Finding, ...] = ()  # These change no verdict.
    evidence: Evidence = field(default_factory=Evidence)
    is_memory_checked: bool = False  # Guard bands or the emulator would have shown a stray access.


@dataclass(frozen=True)
class RepeatOutcome:
    """What further calls showed, with other values in the guard bands."""

    varies: bool = False  # A repeat gave other bits.
    found_stray_read: bool = False


@dataclass(frozen=True)
class Trial:
    """What came of one sample. `triage` says what that means for the op."""

    sample: Sample
    findings: tuple[Finding, ...] = ()
    unchecked: str | None = None  # why the sample could not be judged
    out_of_memory: bool = False  # That is why it is unchecked.
    guarantee_untested: bool = False  # The case could not put its guarantee to the test.
    notes: tuple[str, ...] = ()

    # One record for each phase, in their order. That of a phase which did not run is blank.
    reference: ReferenceWork = ReferenceWork()
    kernel: KernelOutcome = KernelOutcome()
    outputs: CheckedOutputs = field(default_factory=CheckedOutputs)
    repeats: RepeatOutcome = RepeatOutcome()

    # A caller adds these for its report.
    slice_of: str = ""  # the workload that the case stands for, if it is a slice of one
    any_config: frozenset[str] = frozenset()  # kernels that fail it under other configs too

    def with_findings(self, replacements: Mapping[Finding, Finding]) -> "Trial":
        """Keep only these findings, each in its new form and with its comparison."""
        mismatches = {
            replacements[finding]: comparison
            for finding, comparison in self.outputs.mismatches.items()
            if finding in replacements
        }
        outputs = replace(self.outputs, mismatches=mismatches)
        return replace(self, findings=tuple(replacements.values()), outputs=outputs)

    @property
    def needs_bands(self) -> bool:
        """Whether a finding shows only with guard bands."""
        return self.kernel.wrote_into_band or self.repeats.found_stray_read

    @property
    def is_on_a_gpu(self) -> bool:
        return any(tensor.is_cuda for tensor in tensors(self.sample.steps[:1]).values())

    @property
    def has_empty_input(self) -> bool:
        return not all(tensor.numel() for tensor in tensors(self.sample.steps[:1]).values())

    @property
    def blocks(self) -> set[int]:
        return block_sizes(self.kernel.launches)

    @property
    def configs(self) -> dict[str, str]:
        """The config that each autotuned kernel ran with."""
        ran = {launch.kernel: launch.config for launch in self.kernel.launches if launch.config}
        return ran | {decision.kernel: decision.config for decision in self.borrowed}

    @property
    def borrowed(self) -> list[bridge.Decision]:
        """The cached configs that their launches could not have chosen."""
        return [decision for decision in self.kernel.decisions if decision.key_lacks is not None]

    @property
    def needed_configs(self) -> dict[str, str]:
        """The configs without which the failure may not show."""
        return {
            name: config for name, config in self.configs.items() if name not in self.any_config
        }

    @property
    def launched_nothing(self) -> bool:
        """Whether it ran to its end on inputs that are not empty, with no forward launch."""
        ended = self.kernel.called and not (self.kernel.error or self.unchecked)
        return ended and not (self.kernel.forward_launches or self.outputs.is_empty)
