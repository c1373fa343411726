"""Results as JUnit XML: one test case for each op and dtype."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from kernelgauge.check.results import OpResult
from kernelgauge.check.wording import detail_lines, report
from kernelgauge.model.status import Status

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def to_junit(results: Sequence[OpResult], *, allow_unchecked: bool) -> str:
    """An unchecked op is an error, as its exit code is, unless that is allowed."""
    tags = {
        Status.FAILED: "failure",
        Status.ERROR: "error",
        Status.UNCHECKED: "skipped" if allow_unchecked else "error",
        Status.KNOWN: "skipped",
        Status.SKIPPED: "skipped",
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="kernelgauge")
    for result in results:
        for single in [replace(result, parts=[part]) for part in result.parts] or [result]:
            name = single.label + "".join(f"[{part.dtype}]" for part in single.parts)
            seconds = f"{sum(part.seconds for part in single.parts):.3f}"
            case = ElementTree.SubElement(
                suite,
                "testcase",
                name=name,
                classname=Path(single.file).stem,
                file=single.file,
                time=seconds,
            )
            body = ElementTree.SubElement(case, tags.get(single.status, "system-out"))
            body.text = report(single)
            if single.status in tags:
                body.set("type", single.status)
                body.set("message", next(iter(detail_lines(single)), single.skipped))
    suite.set("tests", str(len(suite)))
    for tag, counter in (("failure", "failures"), ("error", "errors"), ("skipped", "skipped")):
        suite.set(counter, str(len(suite.findall(f"*/{tag}"))))
    text = ElementTree.tostring(root, encoding="unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_XML.sub("\ufffd", text) + "\n"
