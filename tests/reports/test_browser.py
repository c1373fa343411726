import pytest
from chromium import CHROMIUM, launch

from kernelgauge.reports.render.pages import write_report

NAMES = "[...document.querySelectorAll('.op:not([hidden]) .name')].map(one => one.textContent)"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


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


def test_the_first_screen_says_what_broke_and_where(page):
    seen = page.run(
        "[...document.querySelectorAll('.op > summary')]"
        ".filter(row => row.getBoundingClientRect().bottom < innerHeight).map(row => row.innerText)"
    )
    assert seen[0].startswith("norm") and "mismatch" in seen[0] and "c037..c038" in seen[0]
    assert sum("regressed" in row for row in seen) == 3


def test_sorts_by_the_number_not_its_text(page):
    page.enter("#search", "steady")
    page.click("[data-by=time] button")
    assert page.run(NAMES)[0] in ("steady_59", "steady_58", "steady_57")
    page.click("[data-by=time] button")
    assert page.run(NAMES)[:11] == [f"steady_{i}" for i in range(11)]


def test_filters_by_text_and_verdict(page):
    page.enter("#search", "DEVICE slow")
    assert page.run(NAMES) == ["slower"]
    page.enter("#search", "")
    page.enter("#verdict", "improved")
    assert page.run(NAMES) == ["faster"]


def test_a_row_opens_to_its_source_with_the_guilty_and_unreached_lines(page):
    marks = (
        "[...document.querySelectorAll('mark')].filter(one => one.checkVisibility())"
        ".map(one => [one.className, one.textContent.trim().slice(0, 2)])"
    )
    assert page.run(marks) == []
    page.click(".op > summary")
    assert page.run(marks) == [["guilty", "11"], ["unreached", "12"]]


def test_fits_a_phone_with_every_row_open(browser, report):
    browser.open(report, width=375)
    browser.run("document.querySelectorAll('details').forEach(one => one.open = true)")
    wider = "[document.documentElement, ...document.querySelectorAll('.op')]"
    assert browser.run(f"{wider}.filter(e => e.scrollWidth > e.clientWidth).length") == 0
