"""The options of a check."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgauge.model.gpus import DEFAULT_GPU


@dataclass(frozen=True)
class CheckSettings:
    device: str = "cpu"
    cards: int = 0  # the real GPUs that workers are spread over
    most_on_cards: int = 0  # the workers that fit in those GPUs' memory, or 0 for any number
    is_paired: bool = False  # Both a GPU and the emulator search this op and dtype.
    gpu: str = DEFAULT_GPU  # the GPU that the emulator impersonates
    only_that_gpu: bool = False  # The user named it, so an op's other `gpus` are left out.
    arch: str = ""  # the architecture of the real GPUs
    is_first_search: bool = True  # An op's first search tests its guarantees most thoroughly.
    probes: bool = True  # The first search also tries what the op does not declare.
    goes_on: bool = True  # After a failure, look for others that have another cause.
    strict: bool = False  # Warnings count as findings.
    workloads: bool = True  # A pass needs the values at the workloads to be judged.
    examples: int | None = None  # for each dtype; None: as many as the op's cost allows
    seed: int = 0
    dtypes: tuple[str, ...] | None = None
    time_budget: float | None = None  # seconds, for all of the search
    jobs: int = 1
    timeout: float = 120.0  # seconds for one call of a kernel
    memory_cap: float | None = None  # GiB, for judging a workload; None: by the device
    sanitize: bool = False
    # The recipes of the cases that failed in a history's earlier runs, each with its op's label.
    open_findings: tuple[tuple[str, str], ...] = ()
    bundles: Path = Path(".kernelgauge/bundles")

    @property
    def is_beside_the_emulator(self) -> bool:
        """Whether this is a GPU's search, which leaves to the emulator what that does better."""
        return self.is_paired and self.device == "cuda"

    @classmethod
    def from_options(cls, options: Mapping[str, Any], **resolved: Any) -> "CheckSettings":
        """`resolved` has the settings that take torch, or the machine, to work out."""
        plain: tuple[str, ...] = ("gpu", "examples", "seed", "time_budget", "timeout", "bundles")
        plain += ("memory_cap", "sanitize", "strict")
        resolved = {"only_that_gpu": "gpu" in options, **resolved}
        if "gpu" in options:
            options = {**options, "gpu": options["gpu"].lower()}
        return cls(**{name: options[name] for name in plain if name in options}, **resolved)
