"""What only real hardware can show. PyTorch runs in a child process, as it does under vLLM."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from safeserve.budget.cards import KnownCard
from safeserve.diagnosis.reader import LogReader
from safeserve.emulator.machine import Cards, emulate
from safeserve.preflight.gpus import NoGpuInfo
from safeserve.preflight.nvidia import visible_gpus

from .rigs import official
from .rigs.harness import ROOT

pytestmark = pytest.mark.gpu
GIB = 2**30
GRAPH_NODES = 34_000  # of Qwen3-8B, with the default graphs
HOLD = """import sys, torch
held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
print(*torch.cuda.mem_get_info(), flush=True)
sys.stdin.read()"""
OVERFLOW = """import torch
def capture_model():
    torch.empty(2**40, dtype=torch.uint8, device="cuda")
capture_model()"""


@pytest.fixture
def gpu():
    try:
        return visible_gpus(os.environ)[0]
    except NoGpuInfo as error:
        return pytest.skip(str(error))


@pytest.fixture
def python(request):
    """One that has PyTorch."""
    if request.config.getoption("--official"):
        return official.program("python")
    return sys.executable if importlib.util.find_spec("torch") else pytest.skip("needs PyTorch")


def test_nvml_shows_memory_as_cuda_sees_it(gpu, python):
    with subprocess.Popen([python, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        free, total = map(int, holder.stdout.readline().split())
        busy = visible_gpus(os.environ)[0]
    assert busy.total_bytes == pytest.approx(total, abs=0.1 * GIB)
    assert busy.free_bytes == pytest.approx(free, abs=0.1 * GIB)
    assert busy.dedicated is False and gpu.free_bytes - busy.free_bytes > GIB


def test_pytorchs_own_oom_is_read(gpu, python):
    reader = LogReader()
    reader.feed(subprocess.run([python, "-c", OVERFLOW], capture_output=True, text=True).stderr)
    found = reader.diagnosis()
    assert found.stage.is_memory and found.figures["tried_bytes"] == 2**40
    assert found.figures["total_bytes"] == pytest.approx(gpu.total_bytes, abs=0.1 * GIB)
    assert 0 < found.figures["free_bytes"] <= found.figures["total_bytes"]


def test_the_emulators_driver_costs(gpu, python, tmp_path, record_property):
    def measure(environ):
        return json.loads(subprocess.check_output([python, ROOT / "scripts/driver-costs.py", "--json"], env=environ))

    real = measure(os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})
    kind = KnownCard(gpu.name, real["total_bytes"], gpu.capability, multiprocessors=real["multiprocessors"])
    with emulate(Cards(kind, 2), Path(python).parents[1], tmp_path) as machine:
        emulated = measure(machine.environment(os.environ) | {"CUDA_VISIBLE_DEVICES": "0,1"})
    record_property("measurements", {name: (real[name], emulated[name]) for name in real})

    def in_a_start(costs):
        once = costs["context_bytes"] + costs["library_bytes"] + costs["first_graph_bytes"]
        return once + GRAPH_NODES * costs["graph_node_bytes"]

    assert in_a_start(emulated) == pytest.approx(in_a_start(real), abs=0.35 * GIB), (real, emulated)
