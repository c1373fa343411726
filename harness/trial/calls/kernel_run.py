"""The kernel's side of a trial: its calls, step by step, with their launches and what it raised."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from kernelgauge import bridge
from kernelgauge.judge.outputs import Outputs
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import (
    KernelFault,
    NoMemory,
    UsageError,
    describe,
    finding_of,
    is_out_of_memory,
    leaves_unchecked,
    raised_at,
    why_unchecked,
)
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.bands import Bands, Fills
from kernelgauge.trial.calls.lost_context import require_context
from kernelgauge.trial.calls.sides import Side, carry, refill
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.records import KernelOutcome, Trial
from kernelgauge.workers import isolation


def at_step(op: Op, sample: Sample, finding: Finding, step: int) -> Finding:
    if op.steps == 1:
        return finding
    whose = "the reference's" if sample.case.resync else "the kernel's own"
    message = f"step {step} is the first to fail, starting from {whose} state. {finding.message}"
    return replace(finding, message=message, step=step)


def finding_of_error(error: BaseException) -> Finding:
    if isinstance(error, KernelFault):
        return finding_of(error)
    if isinstance(error, bridge.COMPILE_ERRORS):
        verb = "fit the GPU" if isinstance(error, bridge.OutOfResources) else "compile"
        return Finding(
            Kind.COMPILE, f"the kernel does not {verb}: {describe(error)}", source=raised_at(error)
        )
    message = f"the kernel raised {describe(error)}"
    return Finding(Kind.EXCEPTION, message, type(error).__name__, raised_at(error))


def unchecked_for(trial: Trial, error: BaseException) -> Trial:
    """Mark `trial` as unchecked, after an error for which `leaves_unchecked` holds."""
    is_memory = isinstance(error, NoMemory) or is_out_of_memory(error)
    return replace(trial, unchecked=why_unchecked(error), out_of_memory=is_memory)


class KernelRun:
    def __init__(
        self, op: Op, sample: Sample, platform: Platform, key: str, fills: Fills | None = None
    ) -> None:
        """`key` names the case to the pool, should the kernel take the process down.

        With no `fills`, the run has no guard bands.
        """
        self._op, self._platform, self._key = op, platform, key
        self.sample = sample
        self.bands = Bands(platform.device, fills)
        self.wrote_into_band = False
        self.error: BaseException | None = None
        self.earlier: Outputs | None = None
        self.launches: list[bridge.Launch] = []
        self.forward_launches = 0
        self._step = 0
        self._known_strays: list[KernelFault] = []
        self._context_lost: isolation.Lost | None = None
        self._session: bridge.Session

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """One session for all steps, so that an autotuner keeps its choice between them."""
        case, platform = self.sample.case, self._platform
        require_context(platform.device)
        tuning = platform.tuning(pick=case.config, first_call=case.first_call, records=True)
        with bridge.session(
            platform.device, platform.gpu_for(self._op), tuning, platform.emulation
        ) as self._session:
            yield

    def calls(self) -> Iterator[tuple[int, Outputs]]:
        """Yield each step whose forward pass returned, even if its backward pass then raised."""
        op, sample = self._op, self.sample
        if sample.case.second_call and sample.earlier is not None:
            self.earlier = self._call(self.bands.inputs(sample.earlier), 1, is_earlier=True)
        if self.error:
            return
        outputs = None
        for step, given in enumerate(sample.steps, 1):
            inputs = self.bands.inputs(given)
            if self.earlier and outputs is None:
                inputs = refill(self.earlier.inputs, inputs)
            if outputs is not None and not sample.case.resync:
                inputs = carry(op, inputs, outputs.inputs)
            outputs = self._call(inputs, step)
            if outputs is not None and not self._context_lost:
                yield step, outputs
            if self.error:
                return

    def _call(
        self, inputs: dict[str, object], step: int, is_earlier: bool = False
    ) -> Outputs | None:
        op, session, returned = self._op, self._session, []
        self._step, already = step, len(session.launches)

        def after_forward(outputs: Outputs) -> None:
            if session.problem:  # the wrapper swallowed it
                raise session.problem
            if step == 1:
                self.forward_launches = len(session.launches) - already
            returned.append(outputs)

        device, draws_upstream = self._platform.device, op.reference is None
        side = Side(
            op, op.kernel, self.sample, device, self.bands.mode(), draws_upstream=draws_upstream
        )
        side.after_forward = after_forward
        side.copy_upstream = self._other_upstream if is_earlier else self.bands.upstream
        with isolation.guard(self._key):
            try:
                side.call(inputs, step)
                self._platform.synchronize()
                if session.problem:
                    raise session.problem
            except UsageError:
                raise
            except (Exception, SystemExit) as error:
                self._context_lost = self._platform.context_lost(error)
                self.error = session.problem or error
                for outputs in returned:
                    outputs.drop_gradients()
            finally:
                session.end_call()
            last = returned[0] if returned else None
            if not self._context_lost and (fault := self.bands.fault(last)):
                self.wrote_into_band = True
                if fault.kind in self._platform.emulation.waived:
                    self._known_strays.append(fault)
                else:
                    self.error, last = fault, None
        self.launches += session.launches[already:]
        return last

    def _other_upstream(self, name: str, grad: torch.Tensor) -> torch.Tensor:
        """Give the earlier call other gradients, so that a buffer which both calls use changes."""
        return self.bands.upstream(name, -grad if grad.element_size() > 1 else grad)

    def completing(self, trial: Trial) -> Trial:
        """Add the kernel's outcome to `trial`, with a finding for whatever stopped the kernel."""
        error = self.error
        waived = [*self._session.waived_faults.values(), *self._known_strays]
        # Of the faults that a `kg.known` let the run go past, the first at each line is reported.
        by_line = {(fault.kind, fault.source): finding_of(fault) for fault in reversed(waived)}
        outcome = KernelOutcome(
            called=not self._context_lost,
            crashed=bool(self._context_lost),
            error=error,
            wrote_into_band=self.wrote_into_band,
            launches=tuple(self.launches),
            forward_launches=self.forward_launches,
            decisions=tuple(self._session.tuner.decisions),
        )
        trial = replace(
            trial,
            findings=(*trial.findings, *reversed(by_line.values())),
            kernel=outcome,
            notes=(*trial.notes, *self._session.notes),
            unchecked=trial.unchecked or next(iter(self._session.gaps), None),
        )
        if error is None:
            return trial
        if self._context_lost:
            finding = self._context_lost.finding
        elif leaves_unchecked(error):
            return unchecked_for(trial, error)
        else:
            finding = at_step(self._op, self.sample, finding_of_error(error), self._step)
        return replace(trial, findings=(*trial.findings, finding))
