"""`safeserve [serve] MODEL`."""

import os
from argparse import Namespace
from typing import TYPE_CHECKING

from safeserve.cli.supervised import supervise
from safeserve.errors import UsageError

if TYPE_CHECKING:
    from safeserve.run.session import Session


def _serve(session: "Session") -> None:
    from safeserve.run.serving import serve

    serve(session)


def run(arguments: Namespace) -> int:
    words = arguments.rest
    if not words and not os.environ.get("SAFESERVE_PROFILE"):
        raise UsageError("name a model, as in `safeserve Qwen/Qwen3-8B`; see `safeserve --help`")
    if any(word.startswith("--help=") for word in words):
        from safeserve.preflight.program import find_vllm
        from safeserve.settings import read_settings

        settings, rest = read_settings(words)
        argv = find_vllm(settings.vllm).argv
        os.execv(argv[0], [*argv, "serve", *rest])
    return supervise("serve", words, _serve)
