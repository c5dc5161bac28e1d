"""What the manual's pages need beside their Python blocks: links that lead somewhere, and a test recipe that passes."""

import re
import sys

import pytest

from tests.project.test_docs import blocks_of, run
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md"), *ROOT.glob("tests/*/*.md")])


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_its_heading(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {to for to, _ in links(ROOT / "README.md")}


def test_the_guides_test_recipe_passes(tmp_path):
    blocks = list(blocks_of((ROOT / "docs/guide.md").read_text("utf-8")))
    for name in ("app.py", "test_app.py"):
        (tmp_path / name).write_text("".join(block.code for block in blocks if block.file == name), "utf-8")
    run([sys.executable, "-m", "pytest", "test_app.py"], tmp_path)
