"""The floats that one source line computes on a sample, in their own dtype and in float64."""

from pathlib import Path
from typing import Final

import numpy as np
import torch

from kernelgauge.engines.core.sites import Rounded, RoundingSite
from kernelgauge.judge.exact_runs import ExactRuns
from kernelgauge.judge.oracle.rounders import rounded
from kernelgauge.model.case import Sample
from kernelgauge.model.errors import describe
from kernelgauge.model.findings import SourceLine
from kernelgauge.model.op import Op
from kernelgauge.trial.calls.for_the_judge import runs_for
from kernelgauge.trial.platform import Platform

_MOST_VALUES: Final = 12


def values_at(op: Op, sample: Sample, platform: Platform, line: SourceLine) -> list[str]:
    """`line.file` may be any tail of the file's path."""
    if platform.device != torch.device("cpu") or not sample.steps:
        return ["--print needs a bundle with tensors, and --device cpu"]
    runs = ExactRuns(runs_for(op, platform, f"values of {op.name}"), sample)
    tail = Path(line.file).parts

    def record(rounds: bool) -> list[tuple[RoundingSite, np.ndarray]]:
        found = []

        def at_site(site: RoundingSite, x: np.ndarray) -> np.ndarray:
            x = rounded(site, x) if rounds else x
            at = site.source
            if at and at.line == line.line and Path(at.file).parts[-len(tail) :] == tail:
                if site.rounded is not Rounded.CONSTANT:
                    found.append((site, x.copy()))
            return x

        try:
            runs.run(at_site, locates=True)
        except Exception as error:
            stops.append(f"The run stopped with {describe(error)}")
        return found

    stops: list[str] = []
    pairs = list(zip(record(rounds=True), record(rounds=False), strict=False))
    lines = [f"{line} computes {len(pairs)} floats or tiles. A tile's first axis is the programs."]
    for index, ((site, short), (_, wide)) in enumerate(pairs[:_MOST_VALUES], 1):
        lines.append(f"  {index}. {site.rounded.value}, shape {short.shape}")
        for label, values in ((site.format, short), ("float64", wide)):
            prefix = f"    {label:<9}"
            lines.append(
                prefix + np.array2string(values, max_line_width=100, prefix=prefix, threshold=32)
            )
    return lines + stops[:1]
