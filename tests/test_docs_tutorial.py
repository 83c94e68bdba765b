import re
from difflib import SequenceMatcher

import pytest

from .rigs import loopback

pytestmark = pytest.mark.vllm
# `tune` works under load, so which settings it tries, and how many, can differ between runs.
LEAST_LIKENESS, LEAST_LIKENESS_OF_TUNE = 0.9, 0.5


def test_the_tutorials_commands_work_and_print_what_it_shows(real):
    from .rigs.tutorial import BLOCK, PAGE, as_it_runs_today  # Its OpenAI client is slow to import.

    if not loopback.is_the_only_network():
        pytest.skip("the tutorial uses fixed ports, and network namespaces are not allowed here")
    for shown, printed in zip(BLOCK.findall(PAGE.read_text()), BLOCK.findall(as_it_runs_today(real)), strict=True):
        words = (re.sub(r"[\w.,]*\d[\w.,]*", "N", text).split() for text in (shown, printed))
        least = LEAST_LIKENESS_OF_TUNE if "safeserve tune" in shown else LEAST_LIKENESS
        assert SequenceMatcher(None, *words, autojunk=False).ratio() >= least, (
            f"run scripts/generate --tutorial\n{printed}"
        )
