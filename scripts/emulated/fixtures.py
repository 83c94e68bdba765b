"""Trims the log of each situation's typed command, for the quick tests in tests/test_emulated_logs.py."""

import re
import sys
import tempfile

from tests.rigs import official
from tests.rigs.harness import ROOT

from .situation import Series, model_folder

FOLDER = ROOT / "tests/fixtures/emulated"
# Banners, routes, tables of backends, and the lines of a traceback that only underline.
NOISE = re.compile(r"[█▀▄]|Route: |\] +\S+ +\| |ulimit|Final IR op|\.py:\d+\] *[~^]*$|^ *$")
# After the engine's traceback come repeats of it, and the API server's, which names no cause.
REPEATS = re.compile(r"^(\(\w+ pid=\d+\) )?(Process EngineCore|Traceback \(most recent)", re.MULTILINE)
# PyTorch's allocator warns before each of its retries, which can be hundreds. The last warning is kept.
RETRIES = re.compile(r"^(.*allocation failed with OOM.*\n)+", re.MULTILINE)


def trimmed(situation):
    log = Series(situation).launch(situation.words()).log.replace("\r\n", "\n")
    log = RETRIES.sub(r"\1", REPEATS.split(log)[0])
    lines = [line.rpartition("\r")[2] for line in log.split("\n")]  # Of a progress bar, its last state.
    text = "".join(f"{line}\n" for line in lines if not NOISE.search(line))
    text = text.replace(str(model_folder(situation.model).parent), "/models")
    text = text.replace(str(official.environment(situation.release)), "/venv")
    text = re.sub(rf"{re.escape(tempfile.gettempdir())}/(tmp|vllm_dist_)\w+", "/cache", text)
    return re.sub(r'File "(?!/venv)[^"]*/lib/python3', 'File "/usr/lib/python3', text)


def write_logs(situations):
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.log"):
        old.unlink()
    for situation in situations:
        (FOLDER / f"{situation.name}.log").write_text(trimmed(situation))
    print(f"Wrote {len(situations)} logs to {FOLDER}.", file=sys.stderr)
