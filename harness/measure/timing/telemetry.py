"""Read a card's clocks, throttling and load. Nothing here changes a setting."""

import subprocess
import time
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
# The load is the share of the last period, of up to a second, in which any kernel ran.
_LOAD_FADES_S = 2.5
_IDLE_PERCENT = 10  # a desktop that is drawn on the card takes a few
_IDLE_READINGS = 3
_POLL_S = 0.1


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


def _load(uuid: str) -> int | None:
    """The card's utilisation in percent, or None if it reports none, as under MIG."""
    command = [
        "nvidia-smi",
        f"--id=GPU-{uuid.removeprefix('GPU-')}",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
    ]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
        return int(answer.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def stays_busy(uuid: str) -> bool:
    """Whether the card goes on working while this process gives it nothing to do.

    The list of a card's processes would not tell: a container sees other process ids or none, and
    a process that merely holds a context, as pytest's may, disturbs no time.
    """
    deadline, idle = time.monotonic() + _LOAD_FADES_S, 0
    while True:
        is_late = time.monotonic() > deadline
        if (load := _load(uuid)) is None:
            return False
        if load > _IDLE_PERCENT and is_late:
            return True
        idle = idle + 1 if load <= _IDLE_PERCENT else 0
        if idle == _IDLE_READINGS:
            return False
        time.sleep(_POLL_S)
