"""The record of a launch, and the base of the modes in which kernels really run."""

from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgauge.bridge import memory
from kernelgauge.bridge.front_end import KernelCall
from kernelgauge.bridge.launch_mode import LaunchMode
from kernelgauge.bridge.tuning.tuner import label_of
from kernelgauge.engines.core.records import Grid
from kernelgauge.model.findings import EngineKind, SourceLine


@dataclass(frozen=True)
class Launch:
    """One launch, and what was established for it. An engine sets each fact that it brings."""

    kernel: str
    grid: Grid
    constants: dict[str, Any] = field(hash=False)
    config: str | None = None
    configs: tuple[str, ...] = ()  # the labels of all the autotuner's configs
    trial: bool = False  # one of a cold autotuner's timing runs
    candidates: tuple[str, ...] = ()  # the labels of the configs that were left after pruning
    engine: EngineKind | None = None
    cuda_arch: int | None = None  # for emulated CUDA C++, the value of `__CUDA_ARCH__`
    is_direct: bool = False  # through a `CompiledKernel` that a library has kept
    bounds_checked: bool = False  # each access was held to its tensor
    races_checked: bool = False
    allows_exact_run: bool = False
    allows_dry_run: bool = False
    lines: frozenset[SourceLine] = frozenset()  # this and those below are empty on a real GPU
    lines_reached: frozenset[SourceLine] = frozenset()
    call_lines: frozenset[SourceLine] = frozenset()  # of calls whose bodies are among the `lines`
    modelled_dots: frozenset[SourceLine] = frozenset()  # that had the card's own accumulation
    atomics: frozenset[SourceLine] = frozenset()
    integers: dict[str, int] = field(default_factory=dict, hash=False)  # among its arguments


class Session(LaunchMode):
    def __init__(self, *args: Any, keeps_launches: bool = True) -> None:
        super().__init__(*args)
        self.launches: list[Launch] = []
        self._keeps_launches = keeps_launches

    def left_unwritten(self, tensor: torch.Tensor) -> None:
        memory.mark_unwritten(tensor)

    def end_call(self) -> None:
        """Called when the user's call has returned, and the harness's own work begins."""

    def _describe(self, call: KernelCall, grid: Grid, constants: dict[str, Any]) -> Launch:
        choice = self.tuner.choice
        if choice is None:
            return Launch(call.name, grid, constants)
        config, candidates = label_of(choice.config), tuple(map(label_of, choice.candidates))
        return Launch(call.name, grid, constants, config, choice.labels, choice.trial, candidates)
