"""Starts the planner in vLLM's environment, on emulated GPUs and with loopback as its only network, and asks it."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from .. import loopback, official

ROOM = {"count": 8, "gib": 2000}  # for any model, and for any number of ranks
SETTINGS = {"OMP_NUM_THREADS": "1", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}


@contextmanager
def oracle(card):
    """Gives `ask(folder, flags)`. vLLM's output for the last question is in `oracle.log` in that folder."""
    assert loopback.is_the_only_network(), "vLLM may run only where loopback is the only network"
    with (
        tempfile.TemporaryDirectory() as scratch,
        official.emulated(card, **ROOM, ram_limit_bytes=8 * 2**30) as machine,
    ):
        argv = [official.program("python"), Path(__file__).with_name("planner.py")]
        environ = official.on(machine, os.environ, scratch) | SETTINGS
        with subprocess.Popen(argv, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as planner:

            def ask(folder, flags):
                question = {"folder": str(folder), "flags": flags, "log": f"{folder}/oracle.log"}
                print(json.dumps(question), file=planner.stdin, flush=True)
                return json.loads(planner.stdout.readline())

            yield ask
