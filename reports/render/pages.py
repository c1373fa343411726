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

from kernelgauge.reports.render import charts, limits, ops, words
from kernelgauge.reports.render.items import items_of
from kernelgauge.reports.render.summary import summarise
from kernelgauge.reports.store import metrics
from kernelgauge.reports.store.runfile import save
from kernelgauge.reports.verdicts.outcome import Outcome
from kernelgauge.reports.verdicts.speed import speeds_of

# GitHub refuses a comment of more than 65,536 characters.
COMMENT_BYTES = 60_000
# Tried in turn until the comment fits: how many items a list shows, and how long a text may be.
COMMENT_SIZES = ((25, 400), (12, 200), (5, 100), (2, 50))


def write_report(outcome: Outcome, folder: Path) -> Path:
    """Write index.html, report.md and report.json, and return the path of the first."""
    page = folder / "index.html"
    save(page, to_html(outcome))
    save(folder / "report.md", to_markdown(outcome))
    save(folder / "report.json", to_json(outcome))
    return page


def to_json(outcome: Outcome) -> bytes:
    return msgspec.json.encode(summarise(outcome), enc_hook=float) + b"\n"


def to_html(outcome: Outcome) -> str:
    style, script = (_asset(name) for name in ("report.css", "report.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    speeds, items = speeds_of(outcome.latest), items_of(outcome)
    return _render(
        "report.html",
        outcome,
        style=style,
        script=script,
        script_hash=digest,
        views=ops.views_of(outcome, items, speeds),
        of_the_machine=[item for item in items if not item.op],
        rooflines=charts.rooflines(outcome.latest, speeds),
    )


def to_markdown(outcome: Outcome) -> str:
    items = items_of(outcome)
    for most, width in COMMENT_SIZES:
        text = _render("report.md", outcome, most=most, width=width, items=items)
        if len(text.encode(errors="replace")) <= COMMENT_BYTES:
            break
    return text


def code_span(text: str, width: int, in_table: bool = False) -> str:
    """Inside a code span nothing is markup, a link or a mention."""
    text = words.printable(" ".join(text.split()))
    text = text if len(text) <= width else text[: width - 1] + "…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " * ("`" in text)
    text = re.sub(r"\\*\|", r"\\|", text) if in_table else text
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""


def _asset(name: str) -> str:
    return (
        files("kernelgauge.reports.render").joinpath("templates", name).read_text(encoding="utf-8")
    )


def _render(template: str, outcome: Outcome, **context: Any) -> str:
    return _environment().get_template(template).render(outcome=outcome, **context)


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
    environment.globals.update(words=words, charts=charts, metrics=metrics, ops=ops, limits=limits)
    environment.filters["code"] = code_span
    return environment
