"""A kernel's exact run on one sample, and its repeats with errors or roundings put back in."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import torch

from kernelgauge import bridge
from kernelgauge.generate.copies import tensors
from kernelgauge.judge.oracle import Oracle
from kernelgauge.judge.sited import KernelOracle
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import KernelFault, NoMemory, Unsupported, describe, is_out_of_memory
from kernelgauge.model.op import Op
from kernelgauge.model.rounding import Rounder
from kernelgauge.runner.process import isolation
from kernelgauge.runner.trial.platform import Platform
from kernelgauge.runner.trial.sides import Outputs, Side, is_large

ON_A_GPU: Final = "it ran on a GPU"


class NoExactRun(Exception):
    """The kernel cannot run in float64. Its text says why, as a clause."""


@dataclass(frozen=True)
class WideRun:
    steps: list[Outputs]
    hooks: bridge.ExactRunHooks
    oracle: KernelOracle


class ExactRuns:
    def __init__(self, op: Op, sample: Sample, platform: Platform, key: str) -> None:
        self._op, self._sample, self._platform, self._key = op, sample, platform, key
        self._repeats: dict[Hashable, WideRun | None] = {}
        self.may_run_native_code = True  # until the first run shows nothing but torch and Triton

    def first(self, reference: Oracle | None) -> WideRun:
        """With no rounding at all. `reference` is the oracle that the reference ran under."""
        if self._platform.is_hardware:
            raise NoExactRun(ON_A_GPU)
        if reference is not None and (reference.not_widened or reference.reads_bits):
            raise NoExactRun("the reference cannot run wholly in float64")
        try:
            run = self.run(None)
        except NoMemory:
            raise
        except (KernelFault, Unsupported) as error:
            raise NoExactRun(str(error)) from None
        except NoExactRun:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise NoExactRun(f"in float64 it raised {describe(error)}") from None
        oracle = run.oracle
        oracle.require_current(list(tensors(run.steps[-1].live).values()))
        if oracle.obstacle:
            raise NoExactRun(oracle.obstacle)
        if oracle.not_widened:
            raise NoExactRun(f"{min(oracle.not_widened)} has no float64 form")
        if oracle.reads_bits:
            raise NoExactRun("it reads the bits of a float that it has computed")
        if reference is None and oracle.rounded_storages:
            raise NoExactRun("it uses floats from outside torch, or from before the call")
        if reference is not None and oracle.rounded_storages != reference.rounded_storages:
            raise NoExactRun("one side uses floats from outside torch, or from before the call")
        self.may_run_native_code = run.hooks.took_address
        return run

    def repeat(self, name: Hashable, rounder: Rounder) -> WideRun | None:
        """Kept under `name`. None if the errors led the kernel astray, as in an index."""
        if name not in self._repeats:
            if any(is_large(run.steps) for run in list(self._repeats.values())[-1:] if run):
                self._repeats.clear()
            try:
                self._repeats[name] = self.run(rounder)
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
        prepare: Callable[[Oracle, dict[str, Any]], None] | None = None,
    ) -> WideRun:
        """With `locates`, torch's operators get source lines too, and stores are listed.

        `prepare` may change the shadows of each step's inputs.
        """
        op, case, platform = self._op, self._sample.case, self._platform
        oracle = KernelOracle(rounder, locates=locates)

        def shadow_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
            return oracle.shadow_of(storage, dtype).memory

        hooks = bridge.ExactRunHooks(shadow_of, rounder, [] if locates else None)
        hooks.waived = frozenset(platform.emulation.waived)
        tuning = bridge.Tuning(pick=case.config, first_call=case.first_call)
        side = Side(op, op.kernel, self._sample, platform.device, oracle)
        if prepare is not None:
            side.before_forward = partial(prepare, oracle)
        with (
            isolation.guard(self._key),
            bridge.exact_session(platform.gpu_for(op), tuning, hooks) as session,
        ):
            steps = side.run(carried=not case.resync)
        if session.problem:  # the wrapper swallowed it
            raise session.problem
        if oracle.obstacle:
            raise NoExactRun(oracle.obstacle)
        if hooks.took_address and oracle.makes_floats and not session.launches:
            raise NoExactRun("native code reads its tensors")
        return WideRun(steps, hooks, oracle)
