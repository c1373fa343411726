"""Read a card's clocks and throttling. Nothing here changes a setting."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

_FIELDS = {
    "driver": "driver_version",
    "sm_mhz": "clocks.sm",
    "max_sm_mhz": "clocks.max.sm",
    "memory_mhz": "clocks.mem",
    "celsius": "temperature.gpu",
    "power_limit_w": "power.limit",
    "throttling": "clocks_throttle_reasons.active",
}
# NVML's bits, less those for an idle card and for clocks that its owner has set.
_POWER_CAP = "power cap"
_REASONS = {
    0x04: _POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_TIMEOUT_S = 10


def parse_state(line: str) -> dict[str, str]:
    """The fields that the card reports; none if the line is not a reading."""
    values = [value.strip() for value in line.strip().split(",")]
    if len(values) != len(_FIELDS):
        return {}
    state = {
        name: value for name, value in zip(_FIELDS, values, strict=True) if value[:1].isdigit()
    }
    if "throttling" in state:
        bits = int(state["throttling"], 16)
        state["throttling"] = ", ".join(name for bit, name in _REASONS.items() if bits & bit)
    return state


def unusual_throttling(state: dict[str, str]) -> str:
    """The reasons for throttling other than the power cap, which any large matmul always hits."""
    reasons = state.get("throttling", "").split(", ")
    return ", ".join(reason for reason in reasons if reason not in ("", _POWER_CAP))


@contextmanager
def reading_state(uuid: str) -> Iterator[dict[str, str]]:
    """Ask nvidia-smi while the body keeps the card busy. The dict is filled on leaving."""
    command = [
        "nvidia-smi",
        f"--id={uuid}",
        f"--query-gpu={','.join(_FIELDS.values())}",
        "--format=csv,noheader,nounits",
    ]
    state: dict[str, str] = {}
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
    except OSError:
        process = None
    try:
        yield state
    finally:
        if process is not None:
            try:
                state.update(parse_state(process.communicate(timeout=_TIMEOUT_S)[0]))
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
