import re

import pytest

from safeserve.errors import Exit
from safeserve.report.events import Event
from scripts.tools.generate import current_files

from .rigs.harness import ROOT
from .rigs.models import write_hub_model
from .rigs.tools import run_tool

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_files_are_current():
    stale = [path for path, text in current_files().items() if (ROOT / path).read_text() != text]
    assert stale == [], "run scripts/generate"


def test_exit_codes_events_and_their_keys_are_all_documented():
    page = (ROOT / "docs/options.md").read_text() + (ROOT / "docs/operations.md").read_text()
    for kind in Event.__subclasses__():
        (row,) = re.findall(rf"^\| `{kind.model_fields['event'].default}` \|.*", page, re.MULTILINE)
        assert [key for key in kind.model_fields.keys() - Event.model_fields.keys() if f"`{key}`" not in row] == []
    assert [code for code in Exit if f"| {code.value} |" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text, options = page.read_text(), (ROOT / "docs/options.md").read_text()
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor
    assert [option for option in re.findall(r"--safe-[a-z-]+", text) if f"| `{option}" not in options] == []


def test_the_messages_that_troubleshooting_quotes_exist():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    source = "".join(path.read_text() for path in ROOT.glob("safeserve/**/*.py"))
    quoted = [
        part for words in re.findall(r"^\| `([^`]+)`", page, re.MULTILINE) for part in re.split(r"\.{3}|\d+", words)
    ]
    assert len(quoted) > 10 and [words for words in quoted if words not in source] == []


@pytest.mark.parametrize(
    ("name", "shape", "gpu"), [("qwen3-8b-24gb", "qwen3-8b", "4090"), ("qwen3-32b-2xh100", "qwen3-32b", "H100")]
)
def test_an_example_profile_fits_the_card_that_it_names(rig, name, shape, gpu):
    write_hub_model(rig.folder / "hub", shape.replace("qwen", "Qwen/Qwen").replace("b", "B"), shape)
    words = ["--safe-profile", ROOT / f"profiles/{name}.yaml", "--gpu", gpu, "--vllm-version", "0.35.0", "--json"]
    plan = rig.call("plan", *words, env={"HF_HUB_CACHE": str(rig.folder / "hub")}).json()
    assert (plan["verdict"], plan["checks"]) == ("fits", []) and plan["max_concurrency"] > 2


@pytest.mark.tools
def test_the_workflows_pass_actionlint():
    result = run_tool("actionlint", *ROOT.glob(".github/workflows/*.yaml"), "deploy/rehearse-in-ci.yaml", cwd=ROOT)
    assert (result.returncode, result.stdout) == (0, "")
