"""How the outcomes of a GPU's jobs and the emulator's become one result. No job is run."""

from dataclasses import replace

import pytest

from kernelgauge.check.jobs.planning import parts_of
from kernelgauge.check.results import DtypeResult
from kernelgauge.check.settings import CheckSettings
from kernelgauge.check.summaries import CaseSummary, LimitSummary, OpenObligations
from kernelgauge.model.findings import Finding, Kind
from kernelgauge.model.op import OpRef
from kernelgauge.model.status import Failure
from kernelgauge.workers.catalog import OpSummary

pytestmark = pytest.mark.gpu
PASSED = DtypeResult("float32", searched=CaseSummary(count=4))


def failed(*kinds):
    failures = [Failure(Finding(kind, "", subject), "float32") for kind, subject in kinds]
    return replace(PASSED, failures=failures)


def settle(card, emulated):
    """The result, and the jobs that are still to run. With None, that search has not ended."""
    op = OpSummary(OpRef("op", "ops.py"), "ops.py", ("float32",), None, ())
    [part] = parts_of(op, CheckSettings(device="cuda", arch="sm_90"))
    [scout] = part.first_jobs()
    further = []
    for job in part.jobs_after(scout, False):
        if outcome := card if job.cards else emulated:
            further += part.jobs_after(job, outcome)
    [result] = part.results("in time")
    return result, further


def test_a_pass_on_the_gpu_is_no_pass_until_the_emulator_has_ended():
    assert settle(PASSED, PASSED)[0].status == "passed"
    assert settle(PASSED, None)[0].unchecked == [
        "in the emulator, float32 was not finished in time"
    ]


def test_a_headroom_that_the_emulator_cannot_vouch_for_stays_unchecked():
    limits = LimitSummary(unchecked=["not known"])
    emulated = replace(PASSED, obligations=OpenObligations(["not known"]), limits=limits)
    assert settle(PASSED, emulated)[0].unchecked == ["not known"]


def test_the_gpu_searches_again_with_mirrors_if_the_emulator_could_run_no_case():
    emulated = DtypeResult("float32", obligations=OpenObligations(gaps=["it is a Gluon kernel"]))
    _, [job] = settle(PASSED, emulated)
    assert (job.cards, job.settings.is_paired) == (1, False)
    result, further = settle(failed((Kind.MISMATCH, "result")), emulated)
    assert (result.status, further) == ("failed", [])


def test_a_guard_bands_finding_joins_the_emulators_and_wrong_values_may_follow_from_it():
    card = failed((Kind.OUT_OF_BOUNDS, "result"), (Kind.MISMATCH, "result"))
    result, _ = settle(card, failed((Kind.OUT_OF_BOUNDS, "out_ptr")))
    assert [failure.found for failure in result.failures] == [
        "in the emulator; the GPU shows it too",
        "on the GPU; it may follow from the emulator's out_of_bounds",
    ]
