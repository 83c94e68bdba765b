"""The rig in which several processes share one simulated GPU."""

import subprocess
import sys

from .rigs.harness import ROOT, is_running, wait_for
from .rigs.standin.shared_card import SharedCard

GIB = 2**30
HOLD = """import sys
from tests.rigs.standin.shared_card import SharedCard
print("granted" if SharedCard(sys.argv[1]).hold(10 * 2**30, 24 * 2**30) else "refused", flush=True)
sys.stdin.read()"""
LOOK = """import json, pynvml
pynvml.nvmlInit()
GPU = pynvml.nvmlDeviceGetHandleByIndex(0)
holders = pynvml.nvmlDeviceGetComputeRunningProcesses(GPU)
print(json.dumps([pynvml.nvmlDeviceGetMemoryInfo(GPU).free, sorted([h.pid, h.usedGpuMemory] for h in holders)]))"""


def test_processes_get_no_more_than_the_card_has_and_a_dead_one_frees_its_share(rig):
    ledger = rig.share_card(24)["shared_card"]
    runs = [rig.spawn(sys.executable, "-c", HOLD, ledger, cwd=ROOT, stdin=subprocess.PIPE) for _ in range(4)]
    wait_for(lambda: all(run.out for run in runs))
    first, second = sorted((run.process for run in runs if "granted" in run.out), key=lambda process: process.pid)
    shown = rig.spawn(sys.executable, "-c", LOOK).json()
    assert shown == [4 * GIB, [[first.pid, 10 * GIB], [second.pid, 10 * GIB]]]

    first.kill()  # Not collected, so it is still listed in /proc.
    wait_for(lambda: not is_running(first.pid))
    assert rig.spawn(sys.executable, "-c", LOOK).json() == [14 * GIB, [[second.pid, 10 * GIB]]]
    card = SharedCard(ledger)
    assert not card.hold(15 * GIB, 24 * GIB) and card.hold(14 * GIB, 24 * GIB)
    assert card.held_by_others() == 10 * GIB and SharedCard(ledger, index=1).holders() == {}
