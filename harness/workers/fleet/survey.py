"""Learn what each node is, and choose nodes that are alike: unlike ones give unlike times."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import kernelgauge
from kernelgauge.model.errors import UsageError
from kernelgauge.reports.store.schema import MachineRecord
from kernelgauge.workers import devices, pool
from kernelgauge.workers.isolation import Lost


@dataclass(frozen=True)
class FleetNode:
    machine: MachineRecord
    versions: dict[str, str]
    harness: str  # see `harness_digest`
    card: str = ""
    arch: str = ""
    workers_per_card: int = 0
    id: str = ""
    cores: int = 0  # those that Ray may use, like `cards`
    cards: int = 0
    accelerator: str = ""  # as Ray names it

    @property
    def kind(self) -> str:
        hardware = self.card or f"{self.cores} x {self.machine.cpu}"
        versions = (f"{name} {self.versions[name]}" for name in ("torch", "triton"))
        return ", ".join(filter(None, [hardware, self.accelerator, *versions]))


def harness_digest() -> str:
    """kernelgauge itself is not shipped, and its version does not tell an edited copy."""
    root, digest = Path(kernelgauge.__file__).parent, hashlib.sha256()
    walk = os.walk(root, followlinks=True)
    for file in sorted(Path(at, name) for at, _, names in walk for name in names):
        digest.update(file.read_bytes() if file.suffix == ".py" else b"")
    return digest.hexdigest()


def _describe(device: str, _: pool.Emit) -> FleetNode:
    import torch

    from kernelgauge.workers.machine import describe_machine, installed_versions

    node = FleetNode(describe_machine(), installed_versions(), harness_digest())
    if devices.resolve_device(device) == "cpu":
        return node
    return replace(
        node,
        versions=node.versions | {"cuda": torch.version.cuda or torch.version.hip or ""},
        card=torch.cuda.get_device_name(),
        arch=devices.arch_of(device),
        workers_per_card=devices.workers_per_card(),
    )


def describe_node(device: str) -> FleetNode | Lost:
    return pool.run_one(_describe, device)


def choose(nodes: Sequence[FleetNode]) -> tuple[list[FleetNode], list[str]]:
    """The largest group of like nodes, and a sentence on each group that is left out."""
    ours = harness_digest()
    if other := next((node for node in nodes if node.harness != ours), None):
        raise UsageError(
            f"--ray: {other.machine.host} has another kernelgauge than this machine. Install the "
            "same one on every node"
        )
    by_kind = itertools.groupby(sorted(nodes, key=lambda node: node.kind), lambda node: node.kind)
    groups = [list(group) for _, group in by_kind]
    chosen = max(groups, key=lambda group: sum(node.cards or node.cores for node in group))
    return chosen, [
        f"{len(group)} of the nodes ({group[0].kind}) are unlike the rest, and get no jobs"
        for group in groups
        if group is not chosen
    ]
