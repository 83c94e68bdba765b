"""The source of a vLLM release, from its wheel, which need not be installed."""

import ast
import os
import subprocess
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

PLATFORMS = ["manylinux1_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 45))]


@cache
def sources(version):
    """The wheel's Python files. Only they are kept, since a wheel is hundreds of megabytes."""
    kept = Path(os.environ["RIG_WHEELS"]) / f"{version}.zip"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            options = ["--no-deps", "--only-binary=:all:", *(f"--platform={name}" for name in PLATFORMS)]
            argv = [os.environ["RIG_PIP"], "download", "-qq", "-d", folder, *options, f"vllm=={version}"]
            if subprocess.run(argv).returncode:
                sys.exit(f"There is no wheel of vLLM {version} to download.")
            with zipfile.ZipFile(*Path(folder).glob("*.whl")) as wheel, zipfile.ZipFile(f"{folder}/py", "w") as out:
                for name in wheel.namelist():
                    if name.endswith(".py") and "/third_party/" not in name:
                        out.writestr(name, wheel.read(name))
            Path(folder, "py").replace(kept)
    with zipfile.ZipFile(kept) as archive:
        return {name.removeprefix("vllm/"): archive.read(name).decode() for name in archive.namelist()}


def parsed(source):
    """Empty if this Python is too old for it."""
    with warnings.catch_warnings(), suppress(SyntaxError):
        warnings.simplefilter("ignore", SyntaxWarning)
        return ast.parse(source)
    return ast.parse("")
