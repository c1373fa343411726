"""A kernel's exact run on one sample, and its repeats with errors or roundings put back in."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Final

import torch

from kernelgauge.bridge.memory import elements_of
from kernelgauge.engines.core.bit_casts import BitCasts
from kernelgauge.engines.core.sites import Rounder
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.oracle.mode import Oracle
from kernelgauge.judge.oracle.outside import RoundedTable, rounded_tables
from kernelgauge.judge.oracle.rounding import CompilingKernelOracle, KernelOracle
from kernelgauge.judge.oracle.shadows import has_shadow
from kernelgauge.judge.outputs import is_large
from kernelgauge.judge.runs import ExactRun, JudgeRuns, NoExactRun
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import KernelFault, NoMemory, Unsupported, describe, is_out_of_memory

ON_A_GPU: Final = "it ran on a GPU"


@contextlib.contextmanager
def _failure_as_no_exact_run() -> Iterator[None]:
    try:
        yield
    except (NoMemory, NoExactRun):
        raise
    except (KernelFault, Unsupported) as error:
        raise NoExactRun(str(error)) from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise NoExactRun(f"in float64 it raised {describe(error)}") from None


def input_floats(sample: Sample) -> list[torch.Tensor]:
    """The storages of the inputs, of which a kernel may keep a copy from an earlier call."""
    given = [tensor for tensor in tensors(sample.steps).values() if has_shadow(tensor)]
    return [elements_of(tensor.untyped_storage(), tensor.dtype.to_real()) for tensor in given]


class ExactRuns:
    def __init__(self, runs: JudgeRuns, sample: Sample, *, is_literal: bool = False) -> None:
        """With `is_literal`, no float that is made of bits is taken for a rounding."""
        self._runs, self._sample = runs, sample
        self._is_literal = is_literal
        self._oracle_type = KernelOracle
        self._repeats: dict[Hashable, ExactRun | None] = {}
        self.tables: list[RoundedTable] = []  # known after the first run
        self.may_run_native_code = True  # until the first run shows nothing but torch and Triton
        self.skips_compiled_code = False  # It ran the Python that torch.compile was given.

    def first(self, reference: Oracle | None) -> ExactRun:
        """Make the run with no rounding at all. Raises NoExactRun if the kernel has none.

        `reference` is the oracle that the reference ran under.
        """
        if self._runs.exact is None:
            raise NoExactRun(ON_A_GPU)
        if reference is not None and reference.not_widened:
            raise NoExactRun("the reference cannot run wholly in float64")
        run = self.audited()
        if run.oracle.met_compile:
            run = self._as_compiled(run)
        if run.oracle.outside:
            self._require_outside_floats_are_old(run)
            theirs = reference.outside if reference else []
            self.tables = rounded_tables(run.oracle.outside, theirs, input_floats(self._sample))
        self.may_run_native_code = run.took_address or self.skips_compiled_code
        return run

    def audited(self) -> ExactRun:
        """A run with no rounding, in which no code bypassed the shadows."""
        with _failure_as_no_exact_run():
            run = self.run(None, audits=True)
        run.oracle.require_current(list(tensors(run.steps[-1].live).values()))
        if run.oracle.obstacle:
            raise NoExactRun(run.oracle.obstacle)
        if run.oracle.not_widened:
            raise NoExactRun(f"{min(run.oracle.not_widened)} has no float64 form")
        return run

    def _as_compiled(self, eager: ExactRun) -> ExactRun:
        """On the fake GPU Inductor generates Triton, which is widened as any other is."""
        if self._runs.compiles_to_triton:
            self._oracle_type = CompilingKernelOracle
            with contextlib.suppress(NoExactRun):
                return self.audited()
        self._oracle_type, self.skips_compiled_code = KernelOracle, True
        return eager

    def _require_outside_floats_are_old(self, run: ExactRun) -> None:
        """Raise NoExactRun if floats from outside the call may be native code's results.

        Such code may write to a buffer that is kept, or hand back memory of its own.
        """
        storages = {storage for storage, _ in run.oracle.outside}
        if not run.has_launches and any(storage in run.addressed for storage in storages):
            raise NoExactRun("native code is given its tensors")
        foreign = {storage for storage in storages if not storage.resizable()}
        if foreign and foreign - {storage for storage, _ in self.audited().oracle.outside}:
            raise NoExactRun("it takes floats from NumPy or from native code")

    def repeat(self, name: Hashable, rounder: Rounder | None, **options: Any) -> ExactRun | None:
        """A run that is cached under `name`. None if its errors made the kernel raise.

        The `options` are those of `run`.
        """
        if name not in self._repeats:
            latest = next(reversed(self._repeats.values()), None)
            if latest is not None and is_large(latest.steps):
                self._repeats.clear()
            try:
                self._repeats[name] = self.run(rounder, **options)
            except Unsupported as error:
                raise NoExactRun(str(error)) from None
            except NoExactRun:
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._repeats[name] = None
        return self._repeats[name]

    def run(
        self,
        rounder: Rounder | None,
        *,
        locates: bool = False,
        audits: bool = False,
        prepare: Callable[[Oracle, dict[str, Any]], None] | None = None,
    ) -> ExactRun:
        """With `locates`, torch's operators get source lines too, and stores are listed.

        With `audits`, it looks out for native code. `prepare` may change the shadows of each step's
        inputs.
        """
        if self._runs.exact is None:
            raise NoExactRun(ON_A_GPU)
        casts = BitCasts(rounder, self._is_literal)
        oracle = self._oracle_type(casts, self.tables, locates=locates)
        oracle.audits = audits

        def before_forward(inputs: dict[str, Any]) -> None:
            if prepare is not None:
                prepare(oracle, inputs)

        run = self._runs.exact(self._sample, oracle, before_forward)
        if oracle.obstacle:
            raise NoExactRun(oracle.obstacle)
        if run.took_address and oracle.makes_floats and not run.has_launches:
            raise NoExactRun("native code reads its tensors")
        return run
