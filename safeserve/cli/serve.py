"""`safeserve [serve] MODEL`."""

import os
from argparse import Namespace

from safeserve.cli.supervised import supervise
from safeserve.errors import UsageError
from safeserve.preflight.program import find_vllm
from safeserve.run.serving import serve
from safeserve.safe_options import read_safe_options


def run(arguments: Namespace) -> int:
    words = arguments.rest
    if not words and not os.environ.get("SAFESERVE_PROFILE"):
        raise UsageError("name a model, as in `safeserve Qwen/Qwen3-8B`; see `safeserve --help`")
    if any(word.startswith("--help=") for word in words):
        safe_options, rest = read_safe_options(words)
        argv = find_vllm(safe_options.vllm).argv
        os.execv(argv[0], [*argv, "serve", *rest])
    return supervise("serve", words, arguments.signals, serve)
