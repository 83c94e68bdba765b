"""`safeserve tune MODEL`."""

import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from safeserve.cli.supervised import supervise
from safeserve.errors import UsageError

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


def run(arguments: Namespace) -> int:
    if not arguments.rest:
        raise UsageError("name a model, as in `safeserve tune Qwen/Qwen3-8B --output qwen.yaml`")
    output = _output(arguments.output) if arguments.output else None

    def job(session: "Session") -> None:
        from safeserve.run.tuning import tune

        tune(session, output)

    return supervise("tune", arguments.rest, job)
