"""The outside programs that check our files. `scripts/test` installs them, and a test skips where it could not."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def find_tool(name):
    installed = sorted(Path(os.environ.get("RIG_TOOLS", "/nonexistent")).glob(f"*/**/bin/{name}"))
    return str(installed[0]) if installed else shutil.which(name) or pytest.skip(f"{name} is not installed")


def run_tool(name, *words, **options):
    return subprocess.run([find_tool(name), *words], capture_output=True, text=True, **options)
