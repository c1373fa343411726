"""The HTML report in headless Chromium, driven over its DevTools pipe."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest

from kernelgauge.reports.render.pages import write_report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
PATIENCE_S = 120
NAMES = (
    "[...document.querySelectorAll('#table tbody tr:not([hidden]) td:first-child > b')]"
    ".map(cell => cell.textContent)"
)

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


class Browser:
    def __init__(self, process):
        self.process, self.session, self.events, self.pending = process, {}, [], b""
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.pending:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium ended"
            self.pending += chunk
        message, self.pending = self.pending.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (reply := self.receive()):
            pass
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width=1280):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def run(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def click(self, selector):
        self.run(f"document.querySelector({selector!r}).click()")

    def enter(self, selector, value):
        self.run(
            f"Object.assign(document.querySelector({selector!r}), {{value: {value!r}}})"
            ".dispatchEvent(new Event('input', {bubbles: true}))"
        )


@contextmanager
def launch(profile):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--disable-dev-shm-usage", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(PATIENCE_S, process.kill)
        watchdog.start()
        try:
            yield Browser(process)
        finally:
            watchdog.cancel()
            process.terminate()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with launch(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def report(eventful, tmp_path_factory):
    return write_report(eventful, tmp_path_factory.mktemp("report"))


@pytest.fixture
def page(browser, report):
    browser.open(report)
    return browser


def test_loads_offline_without_errors(page, report):
    urls = [event["request"]["url"] for event in page.seen("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [report.as_uri()]
    assert page.seen("Runtime.exceptionThrown") == page.seen("Log.entryAdded") == []
    assert page.run("document.querySelector('.map img').naturalWidth") == 4


def test_markup_in_a_name_stays_text(page, hostile):
    assert hostile in page.run(NAMES)
    assert page.run("[document.images.length, document.scripts.length]") == [1, 1]


def test_sorts_by_the_number_not_its_text(page):
    page.enter("#search", "steady")
    page.click("#table th:nth-child(4) button")
    assert page.run(NAMES)[0] in ("steady_59", "steady_58", "steady_57")
    page.click("#table th:nth-child(4) button")
    assert page.run(NAMES)[:11] == [f"steady_{i}" for i in range(11)]


def test_filters_by_text_verdict_and_kind(page):
    page.enter("#search", "FLOAT16 slow")
    assert page.run(NAMES) == ["slower"]
    page.enter("#search", "")
    page.enter("#verdict", "improved")
    assert page.run(NAMES) == ["faster"]
    page.enter("#verdict", "")
    page.enter("#kind", "cost")
    assert page.run(NAMES) == ["norm"]


def test_a_long_table_is_shown_in_parts(page):
    assert len(page.run(NAMES)) == 50
    page.click("#more")
    assert len(page.run(NAMES)) == 65


def test_a_row_opens_its_chart(page):
    charts = "document.querySelectorAll('#table .detail .plot').length"
    for expected in (1, 0):
        page.click("#table tbody td")
        assert page.run(charts) == expected


def test_fits_a_phone(browser, report):
    browser.open(report, width=375)
    wider = "[document.documentElement, ...document.querySelectorAll('.scroll')]"
    assert browser.run(f"{wider}.filter(e => e.scrollWidth > e.clientWidth).length") == 0
