"""A stand-in for `vllm` on PATH: `serve` goes through safeserve, and everything else to the real program."""

import os
import sys

from safeserve import MARK_VARIABLE
from safeserve.cli import main as safeserve
from safeserve.errors import SafeserveError
from safeserve.report.style import Tone, say_now

_FORWARDED_BY = "SAFESERVE_SHIM_PID"


def main() -> int:
    words = sys.argv[1:]
    asks_for_help = any(word == "-h" or word.partition("=")[0] == "--help" for word in words)
    # Under safeserve already, as when --safe-vllm names a script that calls `vllm`, another layer would never end.
    if words[:1] == ["serve"] and not asks_for_help and MARK_VARIABLE not in os.environ:
        return safeserve.main()
    from safeserve.preflight.program import find_vllm  # Only here, so that a server handles signals sooner.

    called_back = MARK_VARIABLE in os.environ or _FORWARDED_BY in os.environ
    try:
        argv = find_vllm(None if called_back else os.environ.get("SAFESERVE_VLLM")).argv
    except SafeserveError as error:
        say_now(str(error), Tone.BAD)
        return error.code
    return os.execve(argv[0], [*argv, *words], os.environ | {_FORWARDED_BY: str(os.getpid())})
