"""Put figures into words."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    label: str
    unit: str = ""  # "s", "B", "%" for a share, or none for a count
    worse: str = ""  # what it means when the figure gets worse
    normally_zero: bool = False  # if so, a new kernel with a nonzero figure is a regression
    optional: bool = False  # a call may stop having this figure and still be measured in full


# Causes come before their effects: an op's changes are told in this order.
METRICS = {
    "host_syncs": Metric("host syncs", worse="a host sync, such as .item(), waits for the GPU"),
    "float64": Metric("float64 operations", worse="promotion to float64", normally_zero=True),
    "spills": Metric("spills", "B", "registers spill to local memory", normally_zero=True),
    "host_growth": Metric("host growth", worse="host work grows faster", optional=True),
    "tensor_cores": Metric("tensor cores", worse="less use of the tensor cores"),
    "fill": Metric("fill of the card", "%", "too few programs leave SMs idle", optional=True),
    "launches": Metric("launches", worse="more kernel launches"),
    "compiles": Metric("compiles", worse="more variants, as for a new constexpr", optional=True),
    "compile_growth": Metric(
        "constexprs that follow a size", worse="recompiles as sizes change", optional=True
    ),
    "bytes_read": Metric("bytes read", "B", "more memory is read"),
    "bytes_written": Metric("bytes written", "B", "more memory is written"),
    "peak_allocation": Metric("peak allocation", "B", "more memory is allocated at once"),
    "bytes_requested": Metric("bytes requested", "B", "more loads and stores"),
    "pipeline": Metric("pipeline depth", worse="fewer tiles are loaded ahead", optional=True),
    "flops": Metric("FLOPs", worse="more arithmetic"),
    "host_steps": Metric("host steps", worse="the wrapper runs more Python", optional=True),
    "access_width": Metric("load width in bits", worse="loads are less vectorised", optional=True),
    "store_width": Metric("store width in bits", worse="stores are less vectorised", optional=True),
    "instructions": Metric("instructions", worse="more machine instructions run", optional=True),
    "registers": Metric("registers", worse="more registers a thread"),
    "rms_error": Metric(
        "RMS error over the least", worse="less accurate on fixed inputs", optional=True
    ),
    "shared_memory": Metric("shared memory", "B", "more shared memory a block"),
    "dot_flops": Metric("FLOPs in matrix products", optional=True),
    "floor_time": Metric("floor", "s", optional=True),
}

ACCURACY = "rms_error"
FLOOR = "floor_time"
# These matter only through the time on the device.
PREDICT_TIME = {
    *("float64", "spills", "tensor_cores", "fill", "launches", "flops", "bytes_read"),
    *("bytes_written", "bytes_requested", "pipeline", "access_width", "store_width"),
    *("instructions", "registers", "shared_memory"),
}

_NAMED_VALUES = {
    "host_growth": {0: "constant", 1: "linear", 2: "quadratic", 3: "cubic"},
    "tensor_cores": {0: "none", 1: "warp-level", 2: "asynchronous"},
}
_SCALES = {
    "s": ((1, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")),
    "B": ((2**40, " TiB"), (2**30, " GiB"), (2**20, " MiB"), (2**10, " KiB"), (1, " B")),
    "": ((1e12, " T"), (1e9, " G"), (1e6, " M"), (1, "")),
}


def metric_of(name: str) -> Metric:
    unit = "s" if name.endswith("_time") else ""
    return METRICS.get(name) or Metric(name.replace("_", " "), unit)


def format_value(value: float | None, metric: str) -> str:
    if value is None:
        return ""
    if value in _NAMED_VALUES.get(metric, ()):
        return _NAMED_VALUES[metric][int(value)]
    if metric_of(metric).unit == "%":
        return f"{value:.0%}" if value >= 0.095 else f"{value:.1%}"
    scales = _SCALES[metric_of(metric).unit]
    scale, suffix = next((pair for pair in scales if abs(value) >= pair[0]), scales[-1])
    scaled = value / scale
    return f"{scaled:,.0f}{suffix}" if abs(scaled) >= 100 else f"{scaled:.3g}{suffix}"


def format_change(change: float | None) -> str:
    if change is None or not math.isfinite(change):
        return ""
    if change >= 9:
        return f"{change + 1:,.0f}x"
    return f"{change:+.0%}" if abs(change) >= 0.1 else f"{change:+.1%}"


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{ending}"
