"""Every link within the manual leads to a file, and to a heading if it names one."""

import re

import pytest

from tests.support import ROOT

MANUAL = sorted(ROOT.glob("docs/*.md"))


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links_in(page):
    """Each link's file and anchor, apart from links to the web."""
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors_in(page):
    """As GitHub makes them: in lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors_in(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_in(ROOT / "README.md")}
    assert [page.name for page in MANUAL if page.resolve() not in linked] == []
