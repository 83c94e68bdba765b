"""`safeserve tune MODEL`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from safeserve.cli.help import help_text, wants_help
from safeserve.cli.own_options import take_options
from safeserve.cli.supervised import supervise
from safeserve.errors import Exit, UsageError

if TYPE_CHECKING:
    from safeserve.run.session import Session


def _output(name: str) -> Path:
    """Checked now, not after minutes of tuning."""
    path = Path(os.path.expanduser(name)).absolute()
    if path.suffix not in (".yaml", ".yml") or os.path.isdir(path):
        raise UsageError(f"--output {name}: vLLM reads a config file only if its name ends in .yaml or .yml")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise UsageError(f"--output {name}: {path.parent} does not exist or cannot be written")
    return path


def run(words: list[str]) -> int:
    if wants_help(words):
        print(help_text())
        return Exit.OK
    options, rest = take_options(words, ["--output"])
    if not rest:
        raise UsageError("name a model, as in `safeserve tune Qwen/Qwen3-8B --output qwen.yaml`")
    output = _output(options["--output"]) if options else None

    def job(session: "Session") -> None:
        from safeserve.run.tuning import tune

        tune(session, output)

    return supervise(rest, job)
