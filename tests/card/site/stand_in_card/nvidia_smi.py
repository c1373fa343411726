"""`nvidia-smi -L` and `--query-gpu`, for cards that are always idle and cool."""

import argparse
import sys

from stand_in_card import identity


def _fields_of(index: int) -> dict[str, object]:
    return {
        "index": index,
        "name": identity.NAME,
        "uuid": f"GPU-{identity.uuid_of(index)}",
        "driver_version": "0.0",
        "memory.total": identity.MEMORY_BYTES >> 20,
        "clocks.sm": identity.CLOCK_KHZ // 1000,
        "clocks.max.sm": identity.CLOCK_KHZ // 1000,
        "clocks.mem": identity.CLOCK_KHZ // 1000,
        "temperature.gpu": 30,
        "power.limit": 100,
        "utilization.gpu": 0,
        "clocks_throttle_reasons.active": "0x0000000000000000",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="nvidia-smi", description=__doc__)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="csv")
    arguments = parser.parse_args()
    cards = [_fields_of(index) for index in range(identity.COUNT)]
    if arguments.id is not None:
        cards = [card for card in cards if arguments.id in (str(card["index"]), card["uuid"])]
    if not cards:
        print("No devices were found")
        sys.exit(6)
    if arguments.query_gpu is None:
        for card in cards:
            print("GPU {index}: {name} (UUID: {uuid})".format(**card))
        return
    names = arguments.query_gpu.split(",")
    if "noheader" not in arguments.format:
        print(", ".join(names))
    for card in cards:
        print(", ".join(str(card.get(name, "[N/A]")) for name in names))
