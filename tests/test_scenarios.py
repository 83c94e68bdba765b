"""The main recoveries, on the official vLLM with a small model, beside a ballast process that takes the GPU's memory.

`scripts/test` runs them on an emulated GPU, and `scripts/test --gpu` on this machine's first, which needs 7 GiB free.
"""

import os
import subprocess
from pathlib import Path

import pytest

from safeserve import __version__
from safeserve.preflight.nvidia import visible_gpus

from .rigs import official
from .rigs.official_rig import DUMMY

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
# A real GPU's overhead may take a launch or two more to learn than the emulated one's.
MOST_LAUNCHES = 4
SHORT_CONTEXT = ["--max-model-len", "8192"]
MOST_OF_THE_CARD = ["--gpu-memory-utilization", "0.95", "--no-enable-extensible-kv-cache"]
BLIND = ["--safe-no-preflight"]  # Otherwise safeserve foresees the failure, and vLLM never meets it.


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def leave_free(request, real, record_property):
    """Puts the rig on a GPU. Calling the result makes the ballast grow until only so many GiB are free."""
    if request.param == "emulated":
        name = f"an EMULATED {real.emulate().cards.kind.name}"
    elif request.config.getoption("--gpu"):
        gpu = visible_gpus(os.environ)[0]
        real.environ |= official.LOOPBACK_ONLY | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        name = f"{gpu.name} ({gpu.total_bytes / 2**30:.1f} GiB, {gpu.free_bytes / 2**30:.1f} free)"
    else:
        pytest.skip("needs an NVIDIA GPU: run scripts/test --gpu")
    real.foresee()
    record_property("machine", f"safeserve {__version__} and vLLM {real.release} on {name}.")
    argv = [official.program("python"), Path(__file__).parent / "rigs/ballast.py"]
    with subprocess.Popen(argv, env=real.environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ballast:

        def grow(gib):
            print(gib, file=ballast.stdin, flush=True)
            assert ballast.stdout.readline() == "done\n", "the ballast could not take the GPU's memory"

        yield grow
    if real.events_path.exists():
        record_property("launches", len(real.events("attempt")))
        record_property("stages", ", ".join(real.stages))
        record_property("report", real.call("report").out)


def check_the_recovery(real, first_stage):
    assert real.complete() == 200 and real.stages[:1] == [first_stage], real.runs[-1].said
    assert len(real.events("attempt")) <= MOST_LAUNCHES, real.runs[-1].said


def test_tune_shortens_a_context_and_plain_vllm_boots_its_profile(real, leave_free):
    leave_free(5.5)
    run = real.serve("tune", real.small_model(), "--safe-attempts", "3", "--output", "pinned.yaml")
    assert run.wait() == 0 and 2048 <= run.profile["max-model-len"] < 40960, run.said
    real.until_healthy(real.spawn(real.vllm, "serve", "--config", "pinned.yaml"))
    assert real.complete([7] * (run.profile["max-model-len"] - 1)) == 200


def test_a_real_checkpoint_with_too_small_a_cache(real, leave_free):
    real.serve(official.SMALL_MODEL, "--kv-cache-memory-bytes", "100M", *BLIND).ready()
    check_the_recovery(real, "kv_too_small")


def test_a_neighbour_that_vllm_runs_into(real, leave_free):
    leave_free(6)
    real.serve(real.small_model(), *SHORT_CONTEXT, *MOST_OF_THE_CARD, *BLIND).ready()
    check_the_recovery(real, "free_memory")


def test_a_neighbour_that_is_seen_before_the_launch(real, leave_free):
    leave_free(6)
    run = real.serve(real.small_model(), *SHORT_CONTEXT, *MOST_OF_THE_CARD).ready()
    assert real.complete() == 200 and "free_memory" not in real.stages, run.said
    assert "--gpu-memory-utilization 0.95 ->" in run.said


def test_a_pinned_cache_that_is_larger_than_what_is_free(real, leave_free):
    leave_free(6)
    cache = ["--kv-cache-memory-bytes", "6G", "--gpu-memory-utilization", "0.01"]
    real.serve(real.small_model(), *SHORT_CONTEXT, *cache, *BLIND).ready()
    check_the_recovery(real, "kv_alloc")


def test_weights_that_cannot_fit(real, leave_free):
    leave_free(6)
    run = real.serve(real.model("qwen3-8b"), *DUMMY, *BLIND)
    assert run.wait() == 4 and real.stages == ["weights"] and "GiB short" in run.said, run.said


def test_a_neighbour_that_grows_while_vllm_serves(real, leave_free):
    leave_free(7)
    run = real.serve(real.small_model(), *SHORT_CONTEXT).ready()
    leave_free(0.03)
    # Their logits need more memory than PyTorch has kept from vLLM's profile run.
    assert real.complete([7] * 8000, prompt_logprobs=1) != 200, "the request found enough memory"
    run.ready(2)
    assert real.complete([7] * 8000) == 200 and "serving" in real.stages and real.context() == 8192, run.said
