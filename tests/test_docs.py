"""The manual's links, anchors and repository paths lead somewhere."""

import re

import pytest
from locations import EXAMPLES, ROOT

FOLDERS = [
    "benchmarks",
    "docs",
    "examples",
    "harness",
    "kernels",
    "reference",
    "reports",
    "suites",
    "tests",
]
MANUAL = [ROOT / "README.md", ROOT / "tests/card/README.md", *sorted(ROOT.glob("docs/*.md"))]
# These lie in the reader's project, not in this one.
READERS_FILES = {"suites/silu.py"}

FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)|^\[[^]]+\]: (\S+)$", re.MULTILINE)
PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./*-]*[\w/*]")
CITED_PAGE = re.compile(r"(?<![\w./-])docs/[\w-]+\.md(?:#[\w-]+)?")


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or anchor in anchors(target)


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "code", FENCED.sub("", page.read_text()))
    links = [inline or defined for inline, defined in LINK.findall(prose)]
    return [link for link in links if "://" not in link and not leads_somewhere(link, page)]


def missing_paths(page):
    """Return the cited paths that match no file. Those in commands count too."""
    cited = set(PATH.findall(page.read_text())) - READERS_FILES
    return sorted(path for path in cited if not any(ROOT.glob(path)))


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_and_anchors_exist(page):
    assert broken_links(page) == []


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_cited_paths_and_scripts_exist(page):
    assert missing_paths(page) == []


def test_the_pages_that_the_source_cites_exist():
    broken = []
    for folder in FOLDERS:
        if folder == "tests":  # Tests write sample projects, which have docs of their own.
            continue
        for source in (ROOT / folder).rglob("*.py"):
            for link in CITED_PAGE.findall(source.read_text()):
                if not leads_somewhere(link, ROOT / "README.md"):
                    broken.append(f"{name_of(source)}: {link}")
    assert broken == []


def test_the_readme_links_every_page_and_holds_the_whole_quickstart():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme
    ] == []
    assert f"```python\n{(EXAMPLES / 'quickstart.py').read_text()}```" in readme


def test_a_broken_link_anchor_and_command_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `--fast`: a title\n"
        "[a](#--fast-a-title) [b](page.md) [c](gone.md) [d](page.md#gone) [e](#a-comment)\n"
        "[f]: gone.py\n"
        "```\n# a comment\npython benchmarks/gone.py examples/*.py\n```\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#gone", "#a-comment", "gone.py"]
    assert missing_paths(page) == ["benchmarks/gone.py"]
