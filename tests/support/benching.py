"""Run `bench` with all its jobs in the test's own process, which spares their start."""

import textwrap

from kernelgauge.bench import card, costs, planning, scheduler, spot_check, verify, worker
from kernelgauge.bench.plan import BenchSettings
from kernelgauge.measure.timing.stopping import Rule
from kernelgauge.model.findings import Kind
from kernelgauge.trial.records import Trial
from kernelgauge.trial.workloads import values as workload_values
from kernelgauge.workers import pool
from kernelgauge.workers.isolation import Lost
from kernelgauge.workers.targets import discover

QUICK = Rule(warm_at_least_s=0, warm_at_most_s=0.001, sample_at_most_s=0.001, max_samples=10)


def _run_here(work, jobs, on_progress=None, wanted=lambda job: True, **options):
    for job in filter(wanted, jobs):
        try:
            yield job, work(job, lambda message, job=job: on_progress(job, message))
        except RuntimeError as error:
            yield job, Lost(Kind.EXCEPTION, str(error))


def in_this_process(monkeypatch, emulates=False):
    """It also leaves out what the tests of the card's path do not look at, to save time."""
    monkeypatch.setattr(spot_check, "_FEWEST_CASES", 2)
    monkeypatch.setattr(costs, "count_costs", lambda *_: None)
    monkeypatch.setattr(verify, "measure_accuracy", lambda *_: [])
    if not emulates:
        monkeypatch.setattr(
            spot_check, "second_opinion", lambda op, sample, *_, **__: Trial(sample)
        )
        monkeypatch.setattr(verify, "emulators_findings", lambda *_: [])
    monkeypatch.setattr(scheduler, "run_jobs", _run_here)
    monkeypatch.setattr(pool, "run_one", lambda work, job, **_: work(job, None))
    monkeypatch.setattr(
        workload_values, "last_answer", lambda work, op, ref, request: [*work(op, request)][-1]
    )
    monkeypatch.setattr(worker, "cap_memory", lambda: None)
    monkeypatch.setattr(worker, "hide_cards", lambda: None)
    monkeypatch.setattr(planning, "hide_cards", lambda: None)
    monkeypatch.setattr(card, "stays_busy", lambda uuid: False)


def measure(source, folder, doing=None, **settings):
    """Progress messages are added to `doing`."""
    (folder / "ops.py").write_text(textwrap.dedent(source))
    usual = {"device": "cuda", "processes": 1, "rule": QUICK, "targets": (), "sweeps": False}
    said = [] if doing is None else doing
    return scheduler.bench(
        discover([str(folder / "ops.py")]),
        BenchSettings(**usual | settings),
        lambda share, text: said.append(text),
    )


def timed(run):
    return {timing.subject for timing in run.timings}


def said(run, level):
    return [note.message for note in run.notes if note.level == level]
