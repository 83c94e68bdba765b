import re

import pytest

from safeserve.errors import Exit
from scripts.tools.generate import current_files

from .rigs.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_files_are_current():
    stale = [path for path, text in current_files().items() if (ROOT / path).read_text() != text]
    assert stale == [], "run scripts/generate"


def test_exit_codes_and_events_are_all_documented():
    page = (ROOT / "docs/options.md").read_text() + (ROOT / "docs/operations.md").read_text()
    source = "".join(path.read_text() for path in ROOT.glob("safeserve/**/*.py"))
    events = set(re.findall(r'\.event\(\s*"(\w+)"', source))
    assert len(events) > 5 and [name for name in events if f"| `{name}` |" not in page] == []
    assert [code for code in Exit if f"| {code.value} |" not in page] == [Exit.FAILED]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text, options = page.read_text(), (ROOT / "docs/options.md").read_text()
    assert [link for link in re.findall(r"\]\(([^)#:]+)[#)]", text) if not (page.parent / link).exists()] == []
    assert [option for option in re.findall(r"--safe-[a-z-]+", text) if f"| `{option}" not in options] == []
