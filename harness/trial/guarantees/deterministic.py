"""The same inputs give the same bits, in whatever order programs run."""

from dataclasses import replace
from typing import Any, Final

import torch

from kernelgauge.bridge.torch.dispatch.mode import PassiveMode
from kernelgauge.generate.copies import first_difference
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.trial.guarantees.probe import Probe, Unjudged
from kernelgauge.trial.records import Trial

BREACH: Final = "With its programs or blocks in another order"
_REPEATS: Final = 8  # where no emulator can shuffle the programs
_aten: Final = torch.ops.aten
_ADDS_BY_INDEX: Final = (_aten.index_add, _aten.index_add_)
_SCATTERS: Final = (
    _aten.scatter_add,
    _aten.scatter_add_,
    _aten.scatter_reduce,
    _aten.scatter_reduce_,
)


class _ReversedSums(PassiveMode):
    """Reverses the order of torch's scattered sums, which use atomics on a GPU."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        packet = getattr(op, "overloadpacket", None)
        if packet in (*_ADDS_BY_INDEX, *_SCATTERS) and args[2].dim() and args[3].dim():
            target, dim, index, source, *rest = args
            along = 0 if packet in _ADDS_BY_INDEX else dim
            source = source.narrow(dim, 0, index.shape[along]).flip(dim)
            args = (target, dim, index.flip(along), source, *rest)
        return op(*args, **(kwargs or {}))


def _in_another_order(probe: Probe) -> Unjudged:
    shuffled = replace(probe, platform=probe.platform.emulating(shuffle=probe.case.seed))
    if probe.platform.is_hardware or torch.are_deterministic_algorithms_enabled():
        return shuffled.run()
    with _ReversedSums():
        return shuffled.run()


def test(probe: Probe) -> Trial | None:
    if probe.is_empty:
        return None
    is_emulated = probe.plain.trial.kernel.launches and not probe.platform.is_hardware
    for _ in range(1 if is_emulated else _REPEATS):
        run = _in_another_order(probe)
        if not run.has_ended:
            break
        if name := first_difference(probe.plain.values, run.values):
            atomics = {line for launch in run.trial.kernel.launches for line in launch.atomics}
            lines = sorted(atomics, key=lambda line: (line.file, line.line))
            message = f"{name} is not bitwise equal"
            if lines:
                message += f". It has atomics at {', '.join(map(str, lines))}"
            finding = Finding(Kind.GUARANTEE, message, name, next(iter(lines), None))
            return replace(run.trial, findings=(finding,))
    return run.trial
