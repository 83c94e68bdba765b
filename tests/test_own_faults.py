"""A fault in safeserve's own code neither stops a launch that vLLM would make nor ends a working server."""

import sys

import pytest

from .rigs.harness import FAULT, wait_for
from .rigs.nvml import StubGpu

pytestmark = pytest.mark.slow
# Each function at the top of these modules raises, wherever it was imported to.
PLANT = """import inspect, sys
import safeserve.cli.serve
from safeserve.cli.main import main
for name, module in list(sys.modules.items()):
    for function in list(vars(module).values()):
        if inspect.isfunction(function) and function.__module__ == name and not function.__closure__:
            if f"{name}.{function.__name__}".startswith("safeserve.%s"):
                function.__code__ = (lambda *_, **__: {}["planted"]).__code__
sys.exit(main())"""
PLACES = ["remedies", "planning", "budget.estimate", "budget.cache", "budget.weights", "run.saving.s", "run.intent"]


def serve_with_faults(rig, place, *words):
    rig.gpus(StubGpu(24))
    words = [rig.model(), "--max-model-len", "8192", *words, *rig.address]
    return rig.spawn(sys.executable, "-c", PLANT % place, *words)


@pytest.mark.parametrize("place", PLACES)
def test_the_server_comes_up_is_ready_and_comes_back_after_an_oom(rig, place):
    run = serve_with_faults(rig, place, "--safe-metrics", "m.prom", "--safe-memory", "23GiB")
    rig.until_healthy(run.until(FAULT))
    wait_for(lambda: is_up((rig.folder / "m.prom").read_text()))
    assert rig.complete(crash="RuntimeError: CUDA error: out of memory") == 500
    wait_for(lambda: len(rig.launches) == 2 or run.process.poll() is not None)
    rig.until_healthy(run)
    assert rig.complete() == 200 and run.stop() == 0 and not rig.survivors
    assert "planted" in run.said


def is_up(metrics):
    return any(line.startswith("safeserve_up") and line.endswith((" 1", " 1.0")) for line in metrics.splitlines())


def test_a_start_that_fails_and_cannot_be_remedied_names_both_causes(rig):
    rig.world(gib=12)
    run = serve_with_faults(rig, "remedies")
    assert run.wait() == 4 and len(rig.launches) == 1 and not rig.survivors
    assert "ran out of memory" in run.said and FAULT in run.said
