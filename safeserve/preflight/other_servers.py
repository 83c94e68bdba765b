"""The other vLLM servers among the processes that hold a GPU, and how to make them take less."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

import psutil

from safeserve.engine import shell
from safeserve.engine.command import Command
from safeserve.engine.release import Release
from safeserve.engine.secrets import without_credentials
from safeserve.preflight.gpus import Gpu

# What comes before a server's arguments: perhaps Python and its options, then a script or a module.
_SERVER = re.compile(
    r"(python[\d.]* (-\S+ |utf8 )*)?"
    r"((vllm|vllm\.entrypoints\.cli\.main|safeserve) serve|safeserve|vllm\.entrypoints\.openai\.api_server)"
)
_MOST_PROGRAM_WORDS = 8


def _server_arguments(words: Sequence[str]) -> Sequence[str] | None:
    names = [os.path.basename(word) for word in words[:_MOST_PROGRAM_WORDS]]
    ends = (end for end in range(len(names), 0, -1) if _SERVER.fullmatch(" ".join(names[:end])))
    return next((words[end:] for end in ends), None)


def _server_of(pid: int) -> tuple[int, str | None] | None:
    """The pid and model of the server that a worker belongs to, unless that is this one."""
    found: list[tuple[int, str | None]] = []
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (worker, *worker.parents()):
            if process.pid == os.getpid():
                return None
            with suppress(psutil.Error):
                if (arguments := _server_arguments(process.cmdline())) is not None:
                    found.append((process.pid, Command.parse(arguments, Release()).model))
    # The outermost process is the one to restart: safeserve would start its vLLM again.
    return (found[-1][0], next((model for _, model in found if model), None)) if found else None


def advice_to_cap(gpus: Sequence[Gpu]) -> list[str]:
    """One piece of advice for each server. Its arguments may hold secrets, so only its model is shown."""
    servers = dict(server for gpu in gpus for holder in gpu.holders or () if (server := _server_of(holder.pid)))
    return [
        f"To cap the other vLLM server (pid {pid}), restart it as "
        f"`safeserve {shell.quote(without_credentials(model or 'MODEL'))} ... --safe-memory needed`, "
        "or with a lower --gpu-memory-utilization."
        for pid, model in servers.items()
    ]
