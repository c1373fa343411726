"""Decide which searches an op gets, and on which engines."""

from dataclasses import replace

from kernelgauge.check.jobs.job import CheckJob
from kernelgauge.check.jobs.parts import BothEngines, Searches
from kernelgauge.check.settings import CheckSettings
from kernelgauge.model.gpus import GPUS, most_like
from kernelgauge.model.guarantees import Guarantee
from kernelgauge.workers.catalog import OpSummary


def _runs_on(op: OpSummary, device: str) -> bool:
    return op.devices is None or device in op.devices


def _real_gpu(op: OpSummary, settings: CheckSettings) -> str | None:
    """The table's name for the machine's GPU, if there is one and the op is for it."""
    if settings.device != "cuda" or not _runs_on(op, "cuda"):
        return None
    if not op.gpus:
        return most_like(settings.arch)
    return next((name for name in op.gpus if GPUS[name].arch == settings.arch), None)


def _emulated_gpus(op: OpSummary, settings: CheckSettings, real: str | None) -> list[str]:
    """The GPUs that the emulator impersonates. The `real` one comes first."""
    if not _runs_on(op, "cpu"):
        return []
    if op.gpus:
        names = [name for name in op.gpus if name == settings.gpu or not settings.only_that_gpu]
    else:
        names = [settings.gpu] if real is None or settings.only_that_gpu else []
    return list(dict.fromkeys([real, *names] if real else names))


def why_skipped(op: OpSummary, settings: CheckSettings) -> str:
    """Empty if the op is checked."""
    if op.unreached:
        return op.unreached
    if not (_runs_on(op, "cpu") or _runs_on(op, settings.device)):
        return "it runs on cuda only"
    if _real_gpu(op, settings) is None and not _emulated_gpus(op, settings, None):
        return f"it is for {' or '.join(op.gpus)} only"
    if settings.dtypes is not None and set(op.dtypes).isdisjoint(settings.dtypes):
        return f"its dtypes are {', '.join(op.dtypes)}"
    return ""


def parts_of(op: OpSummary, settings: CheckSettings) -> list[Searches]:
    """The searches of each dtype. An op that is not for the machine's GPU is only emulated."""
    if why_skipped(op, settings):
        return []
    open_findings = tuple(item for item in settings.open_findings if item[0] == op.ref.label)
    settings = replace(settings, open_findings=open_findings)
    real = _real_gpu(op, settings)
    gpus = _emulated_gpus(op, settings, real)
    parts: list[Searches] = []
    for dtype in op.dtypes:
        if settings.dtypes is not None and dtype not in settings.dtypes:
            continue
        own = replace(settings, is_first_search=settings.is_first_search and not parts)
        emulated: list[CheckJob] = []
        for gpu in gpus:
            choices = replace(
                own,
                device="cpu",
                gpu=gpu,
                is_first_search=own.is_first_search and not emulated,
                is_paired=real is not None,
                sanitize=own.sanitize and real is None,
            )
            emulated.append(CheckJob(op.ref, dtype, choices, is_further_gpu=bool(emulated)))
        if real is None:
            parts.append(Searches(emulated))
            continue
        cards = 2 if Guarantee.ANY_DEVICE in op.guarantees else 1
        card = CheckJob(op.ref, dtype, replace(own, gpu=real, is_paired=bool(gpus)), cards=cards)
        parts.append(BothEngines(card, emulated[0], emulated[1:]) if gpus else Searches([card]))
    return parts
