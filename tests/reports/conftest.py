from dataclasses import replace

import numpy as np
import pytest
from run_files import CARD, cost, night_run, noisy, timing

from kernelgauge.reports.store.runfile import record
from kernelgauge.reports.store.schema import CheckRecord, FindingRecord, Source
from kernelgauge.reports.verdicts.assess import assess_folder

HOSTILE = '=1+1 <img src=x onerror="window.hacked=1"></script> `|` [a](b) @all \x1b[2J größe'
KERNEL = f"def _norm(x):\n    wrong(x)\n    never(x)  # {HOSTILE}\n"


def write_eventful(folder):
    shapes = {f"steady_{i}": [1 + i] * 40 for i in range(60)}
    shapes |= {
        "slower": [1] * 32 + [1.3] * 8,
        "faster": [1] * 25 + [0.8] * 15,
        "drifting": np.linspace(1, 1.2, 40),
        HOSTILE: [1] * 35 + [1.1] * 5,
    }
    values = {op: noisy(shape, 0.01, seed) for seed, (op, shape) in enumerate(shapes.items())}
    machine = replace(CARD, peak_gb_per_s=2000, peak_tflops={"float16": 800, "float32": 60})
    finding = FindingRecord(
        kind="mismatch",
        message=f"{HOSTILE} differs",
        source="ops.py:11",
        repro="kernelgauge repro norm.kgb",
        error_map=((0.1, 0.2, 0.6, 3.0), (0.0, 0.1, None, 90.0)),
    )
    for night in range(40):
        late = night >= 38
        timings = [timing(op, series[night], dtype="float16") for op, series in values.items()]
        timings[0] = replace(timings[0], gb_per_s=1500.0, tflops=3.0, roofline_share=0.75)
        timings.append(timing("steady_0", 2.5e-3, dtype="float16", subject="reference"))
        parts = {"_norm": 2**20} | ({"aten.clone": 2**20} if late else {})
        findings = (finding,) * late
        run = night_run(
            night,
            machine=machine,
            versions={"triton": "3.8.0" if night >= 32 else "3.7.0"},
            timings=tuple(timings),
            costs=(cost("bytes_read", sum(parts.values()), parts=parts, least=2**20),),
            sources=(
                Source(op="norm", file="ops.py", first_line=10, text=KERNEL, unreached=(12,)),
            ),
            checks=(
                CheckRecord(op="norm", status="failed" if late else "passed", findings=findings),
                CheckRecord(
                    op="adam", status="passed", margin=0.2, tolerances=("twice (atomics)",)
                ),
            ),
        )
        record(run, folder)
    return folder


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def eventful_history(tmp_path_factory):
    """Forty nights with something of everything."""
    return write_eventful(tmp_path_factory.mktemp("eventful"))


@pytest.fixture(scope="session")
def eventful(eventful_history):
    return assess_folder(eventful_history)
