"""Write an outcome as HTML, Markdown and JSON."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from kernelgauge.reports.render import charts, commands, limits, ops, words
from kernelgauge.reports.render.briefing import briefing
from kernelgauge.reports.render.coverage import coverage_of
from kernelgauge.reports.render.headline import headline
from kernelgauge.reports.render.invocation import UNKNOWN_INVOCATION, Invocation
from kernelgauge.reports.render.items import items_of
from kernelgauge.reports.render.summary import summarise
from kernelgauge.reports.render.warnings import warnings_of
from kernelgauge.reports.store import metrics
from kernelgauge.reports.store.runfile import save
from kernelgauge.reports.verdicts.outcome import Outcome
from kernelgauge.reports.verdicts.speed import speeds_of

# GitHub refuses a comment of more than 65,536 characters.
COMMENT_BYTES = 60_000
# Tried in turn until the comment fits: how many items a list shows, and how long a text may be.
COMMENT_SIZES = ((100, 400), (50, 300), (25, 300), (12, 200), (5, 100), (2, 50))
# The columns and rows of a comment's first screen that are left between the headline and the folds.
BRIEFING_SIZE = (94, 17)


def write_report(
    outcome: Outcome, folder: Path, invocation: Invocation = UNKNOWN_INVOCATION
) -> Path:
    """Write index.html, report.md and report.json, and return the path of the first."""
    page = folder / "index.html"
    save(page, to_html(outcome, invocation))
    save(folder / "report.md", to_markdown(outcome, invocation))
    save(folder / "report.json", to_json(outcome, invocation))
    return page


def to_json(outcome: Outcome, invocation: Invocation = UNKNOWN_INVOCATION) -> bytes:
    return msgspec.json.encode(summarise(outcome, invocation), enc_hook=float) + b"\n"


def to_html(outcome: Outcome, invocation: Invocation = UNKNOWN_INVOCATION) -> str:
    style, script = _asset("report.css"), _asset("report.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    speeds, items = speeds_of(outcome.latest), items_of(outcome)
    return _render(
        "report.html",
        outcome,
        invocation,
        style=style,
        script=script,
        script_hash=digest,
        views=ops.views_of(outcome, items, speeds),
        machine_items=[item for item in items if not item.op],
        rooflines=charts.rooflines(outcome.latest, speeds),
    )


def to_markdown(outcome: Outcome, invocation: Invocation = UNKNOWN_INVOCATION) -> str:
    items = items_of(outcome)
    context = {
        "items": items,
        "briefing": briefing(outcome, invocation, items, *BRIEFING_SIZE),
        "warnings": [warning.brief for warning in warnings_of(outcome.checks)],
    }
    for most, width in COMMENT_SIZES:
        text = _render("report.md", outcome, invocation, most=most, width=width, **context)
        if len(text.encode(errors="replace")) <= COMMENT_BYTES:
            break
    return text


def code_span(text: str, width: int, in_table: bool = False) -> str:
    """Inside a code span nothing is markup, a link or a mention."""
    text = words.printable(" ".join(text.split()))
    text = text if len(text) <= width else text[: width - 1] + "…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text else ""
    text = re.sub(r"\\*\|", r"\\|", text) if in_table else text
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""


def _asset(name: str) -> str:
    return (
        files("kernelgauge.reports.render").joinpath("templates", name).read_text(encoding="utf-8")
    )


def _render(name: str, outcome: Outcome, invocation: Invocation, **context: Any) -> str:
    template = _environment().get_template(name)
    return template.render(
        outcome=outcome,
        invocation=invocation,
        headline=headline(outcome, invocation),
        exit_code=invocation.exit_code(outcome),
        coverage=coverage_of(outcome),
        **context,
    )


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        words=words, charts=charts, metrics=metrics, ops=ops, limits=limits, commands=commands
    )
    environment.filters["code"] = code_span
    return environment
