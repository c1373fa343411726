"""What the cards say of themselves, to torch and through nvidia-smi."""

import os

NAME = "Stand-in H100"
COUNT = int(os.environ["STAND_IN_CARD_COUNT"])
MEMORY_BYTES = int(os.environ["STAND_IN_CARD_BYTES"])
MULTIPROCESSORS = 132
SHARED_BYTES_PER_BLOCK = 227 << 10
CLOCK_KHZ = 1_000_000


def uuid_of(physical_card: int) -> str:
    """device/devices.h reads the card's index back from the first group."""
    return f"{physical_card + 1:08x}-0000-4000-8000-000000000000"
