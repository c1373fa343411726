"""Each output's error on fixed inputs, so that a kernel which loses accuracy shows in a history."""

from collections.abc import Mapping
from typing import Any, Final

import torch

from kernelgauge.bench.plan import Cell
from kernelgauge.call import BACKWARD, FORWARD
from kernelgauge.generate.build import build_sample
from kernelgauge.generate.values import FAN_IN_SCALED
from kernelgauge.judge.evidence import family
from kernelgauge.judge.judgement import Effort
from kernelgauge.judge.numerics import distance, rms
from kernelgauge.judge.oracle.shadows import WIDER
from kernelgauge.judge.precision.errors import least_error
from kernelgauge.model.case import Case, TensorSpec
from kernelgauge.model.op import Op, dtype_name, format_params, without_addresses
from kernelgauge.model.tree import GRAD
from kernelgauge.reports.store.metrics import ACCURACY
from kernelgauge.reports.store.schema import Cost
from kernelgauge.trial.platform import Platform
from kernelgauge.trial.run import run_trial

_FEWEST_ELEMENTS: Final = 64  # the RMS of fewer errors is a matter of chance
# Another order of summation moves a float32 error severalfold. A narrower result's error is mostly
# its final rounding, which no tuning moves. A slack is a share of the larger of two figures.
_SLACK: Final = {4: 0.75}
_NARROW_SLACK: Final = 0.25


def measure_accuracy(op: Op, cell: Cell, params: Mapping[str, Any], device: str) -> list[Cost]:
    """Measure each output's RMS error, as a multiple of that of rounding the exact result once."""
    platform = Platform(torch.device(device), op.default_gpu)
    case = Case(params, cell.dtype, specs=(TensorSpec(FAN_IN_SCALED),))
    with platform.host(op):
        trial = run_trial(
            op, build_sample(op, case, platform.device), platform, effort=Effort.HASTY
        )
    costs: dict[str, Cost] = {}
    for name, comparison in trial.outputs.comparisons.items():
        is_passing_float = comparison.margin <= 1 and comparison.dtype in WIDER
        if not is_passing_float or comparison.expected.count_nonzero() < _FEWEST_ELEMENTS:
            continue
        least = rms(least_error(comparison.expected, comparison.dtype))
        error = rms(distance(comparison.actual, comparison.expected)) / least
        slack_share = _SLACK.get(min(comparison.dtype.itemsize, 4), _NARROW_SLACK)
        if family(name) not in costs or error > costs[family(name)].value:
            costs[family(name)] = Cost(
                op=cell.ref.label,
                workload=without_addresses(format_params(params)),
                dtype=dtype_name(cell.dtype),
                phase=BACKWARD if name.endswith(GRAD) else FORWARD,
                kernel=family(name),
                target=torch.cuda.get_device_name() if device == "cuda" else "cpu",
                metric=ACCURACY,
                value=round(error, 2),
                slack=round(max(error, 1) * slack_share, 2),
            )
    return list(costs.values())
