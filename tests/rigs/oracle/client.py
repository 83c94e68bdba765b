"""Starts the planner in vLLM's environment, with loopback as its only network, and puts questions to it."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from .. import loopback, official

HERE = Path(__file__).parent
CARD = {"gib": 20000, "count": 16}  # Room for any model, and for any number of ranks.
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


@contextmanager
def oracle():
    """Gives `ask(folder, flags, capability)`. vLLM's output for the last question is in `oracle.log` in that folder."""
    assert loopback.is_the_only_network(), "vLLM may run only where loopback is the only network"
    with tempfile.TemporaryDirectory() as scratch:
        driver = f"{scratch}/libcuda.so.1"
        subprocess.run(["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", driver, HERE / "no_driver.c"], check=True)
        environ = os.environ | official.simulated_gpu(**CARD) | SETTINGS
        environ |= {"ORACLE_LIBCUDA": driver, "VLLM_CACHE_ROOT": scratch}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([official.program("python"), HERE / "planner.py"], env=environ, **pipes) as planner:

            def ask(folder, flags, capability):
                question = {"folder": str(folder), "flags": flags, "capability": capability}
                print(json.dumps(question | {"log": f"{folder}/oracle.log"}), file=planner.stdin, flush=True)
                return json.loads(planner.stdout.readline())

            yield ask
