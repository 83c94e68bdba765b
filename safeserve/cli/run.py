"""`safeserve run MODEL -- COMMAND...`."""

import os
import shutil
from argparse import Namespace

from safeserve.cli.supervised import supervise
from safeserve.errors import UsageError
from safeserve.run.jobs import run_job

_EXAMPLE = "as in `safeserve run Qwen/Qwen3-8B -- python evaluate.py`"


def _require_program(name: str) -> None:
    """Checked now, not after minutes of starting."""
    if shutil.which(name):
        return
    if os.path.exists(name):
        raise UsageError(
            f"{name} cannot be run as it is; give its path and make it executable, or name its interpreter"
        )
    # The rest of such a word may be secret.
    if " " in name or "=" in name:
        raise UsageError("the job runs without a shell: give its words apart, or begin it with `sh -c` or `env`")
    raise UsageError(f"the job's program, {name!r}, was not found{'' if '/' in name else ' on PATH'}")


def run(arguments: Namespace) -> int:
    if not arguments.job:
        raise UsageError(f"put -- and then the job's command after vLLM's flags, {_EXAMPLE}")
    if not arguments.rest and not os.environ.get("SAFESERVE_PROFILE"):
        raise UsageError(f"name a model, {_EXAMPLE}")
    _require_program(arguments.job[0])
    return supervise("run", arguments.rest, arguments.signals, lambda session: run_job(session, arguments.job))
