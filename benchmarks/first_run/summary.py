"""A run's summary, as Markdown."""

from collections.abc import Sequence

from first_run.progress import Progress
from first_run.records import Attempt, CallInfo, Setting


def label_of(call: CallInfo) -> str:
    if call.setting is Setting.CARD:
        return f"{call.machine.get('card')}, code {call.code}"
    return f"NO MEASUREMENT ({call.setting}), code {call.code}"


def what_is_rerun(progress: Progress, pieces: Sequence[str]) -> list[str]:
    """Sentences on the pieces that are left only because the code has changed."""
    first, last = [], []
    for piece in filter(progress.is_left, pieces):
        if progress.passed_with_other_code(piece):
            last.append(piece)
        elif progress.outcomes(piece, same_code=False):
            first.append(piece)
    sentences = []
    if first or last:
        sentences.append("The code has changed. Earlier results are kept, with their code's label.")
    if first:
        sentences.append(f"These did not pass, and run again in their turn: {', '.join(first)}.")
    if last:
        sentences.append(f"These passed, and run again after all others: {', '.join(last)}.")
    return sentences


def status_lines(progress: Progress, pieces: Sequence[str]) -> list[str]:
    """The pieces by their latest outcome with the present code."""
    by_outcome: dict[str, list[str]] = {}
    for piece in pieces:
        outcome = "left" if progress.is_left(piece) else progress.outcomes(piece)[-1]
        by_outcome.setdefault(outcome, []).append(piece)
    return [f"{word} ({len(names)}): {', '.join(names)}" for word, names in by_outcome.items()]


def _section(attempt: Attempt, call: CallInfo) -> list[str]:
    took = f" after {attempt.seconds:.0f} s" if call.setting is Setting.CARD else ""
    about = f"Call {attempt.call + 1}: {label_of(call)}. Its files are in `{attempt.folder}`."
    printed = [f"    {line}" for line in attempt.lines]
    return [f"## {attempt.piece}: {attempt.outcome}{took}", "", about, "", *printed, ""]


def summary_of(progress: Progress, pieces: Sequence[str]) -> str:
    lines = ["# A run of gpu_run.py", ""]
    for number, call in enumerate(progress.calls, 1):
        machine = ", ".join(f"{name} {value}" for name, value in call.machine.items())
        commit = f", commit {call.commit}" if call.commit else ""
        lines.append(f"- Call {number}, {call.started}: {label_of(call)}{commit}; {machine}")
    lines += ["", "The pieces that the last call was asked for:", ""]
    lines += [f"- {line}" for line in status_lines(progress, pieces)]
    lines += ["", *what_is_rerun(progress, pieces)]
    lines += ["Files that had no room are listed under `dropped` in progress.json.", ""]
    for attempt in sorted(progress.attempts, key=lambda attempt: attempt.piece):
        lines += _section(attempt, progress.calls[attempt.call])
    return "\n".join(lines)
