"""`safeserve [serve] MODEL`."""

import os
from argparse import Namespace

from safeserve.cli.supervised import supervise
from safeserve.errors import UsageError
from safeserve.preflight.program import find_vllm
from safeserve.run.serving import serve
from safeserve.settings import read_settings


def run(arguments: Namespace) -> int:
    words = arguments.rest
    if not words and not os.environ.get("SAFESERVE_PROFILE"):
        raise UsageError("name a model, as in `safeserve Qwen/Qwen3-8B`; see `safeserve --help`")
    if any(word.startswith("--help=") for word in words):
        settings, rest = read_settings(words)
        argv = find_vllm(settings.vllm).argv
        os.execv(argv[0], [*argv, "serve", *rest])
    return supervise("serve", words, arguments.signals, serve)
