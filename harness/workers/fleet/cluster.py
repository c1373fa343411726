"""Connect to a Ray cluster, or start one on this machine."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final
from unittest import mock

from kernelgauge.model.errors import UsageError
from kernelgauge.workers.devices import require_device_name
from kernelgauge.workers.fleet.survey import FleetNode, describe_node
from kernelgauge.workers.isolation import Lost

LOCAL: Final = "local"
_CONNECT_S: Final = 10.0  # Ray itself would try a wrong address for many minutes
_OBJECT_STORE_BYTES: Final = 2 << 30  # for a shipment and some bundles
_SLIVER: Final = 0.01  # of a card, which is enough to be shown one
_ACCELERATOR: Final = "accelerator_type:"


def _import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError:
        raise UsageError("--ray needs Ray: install kernelgauge with its `ray` extra") from None
    return ray


@contextlib.contextmanager
def on_loopback() -> Iterator[Any]:
    """Yield the `ray` module. Nodes started inside listen on 127.0.0.1, and contact nobody."""
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    settings["RAY_worker_niceness"] = "0"  # by default any other process would starve the jobs
    with mock.patch.dict(os.environ, settings):
        ray = _import_ray()
        # With no dashboard and no statistics, Ray's API server still asks the clouds' metadata
        # services where it runs. Nothing here needs that server.
        with (
            mock.patch.object(ray._private.node.Node, "start_api_server"),
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield ray


def _require_reachable(address: str) -> None:
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdigit() and int(port) < 1 << 16):
        raise UsageError(f"--ray must be {LOCAL}, auto or the head's HOST:PORT, not {address}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except OSError as error:
        raise UsageError(f"--ray: no cluster answers at {address}: {error}") from None


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module."""
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with contextlib.ExitStack() as stack:
        if address == LOCAL:
            ray = stack.enter_context(on_loopback())
            options |= {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
            options["num_cpus"] = len(os.sched_getaffinity(0))
        else:
            ray = _import_ray()
            if address != "auto":
                _require_reachable(address)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, **options)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UsageError(f"--ray {address}: {error}") from None
        yield ray


def on_nodes(ids: list[str]) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": f"in({','.join(ids)})"}}


def survey(ray: Any, device: str | None) -> tuple[str, list[FleetNode]]:
    """The device, and the nodes that have it."""
    require_device_name(device)
    offers = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    offers = {id_: has for id_, has in offers.items() if has.get("CPU", 0) >= 1}
    with_cards = {id_: has for id_, has in offers.items() if has.get("GPU", 0) >= 1}
    on_cards = device == "cuda" or (device != "cpu" and bool(with_cards))
    device, offers = ("cuda", with_cards) if on_cards else ("cpu", offers)
    if not offers:
        raise UsageError(f"--ray: no node of the cluster has a {'GPU' if on_cards else 'CPU'}")
    task = ray.remote(describe_node).options
    asked = {
        id_: task(num_cpus=0, num_gpus=_SLIVER * on_cards, **on_nodes([id_])).remote(device)
        for id_ in offers
    }
    nodes = []
    for id_, has in offers.items():
        try:
            node = ray.get(asked[id_])
        except ray.exceptions.RayError as error:
            last = str(error).strip().rpartition("\n")[2]
            raise UsageError(f"--ray: node {id_[:8]} cannot run kernelgauge: {last}") from None
        if isinstance(node, Lost):
            raise UsageError(f"--ray: on node {id_[:8]}: {node.message}")
        named = (
            resource.removeprefix(_ACCELERATOR)
            for resource in has
            if resource.startswith(_ACCELERATOR)
        )
        cores, cards = int(has["CPU"]), int(has["GPU"]) if on_cards else 0
        nodes.append(replace(node, id=id_, cores=cores, cards=cards, accelerator=next(named, "")))
    return device, nodes
