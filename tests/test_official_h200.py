"""Commands that ran on a real H200 must go the same way on the emulated one."""

import pytest

from scripts.emulated import h200
from scripts.emulated.launches import cache_gib
from scripts.emulated.loads import LOADS

from .rigs.harness import http
from .rigs.official_rig import DUMMY
from .rigs.runnable_models import write_runnable_model

pytestmark = [pytest.mark.vllm, pytest.mark.families, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GIB = 2**30


@pytest.fixture(scope="module")
def release():
    return h200.RELEASE


@pytest.fixture
def card(real):
    real.environ |= h200.VARIABLES
    real.foresee()
    real.emulate(h200.CARD)
    return real


def serve(rig, model, flags):
    return rig.serve(write_runnable_model(rig.folder, model), *DUMMY, *flags.split(), merged=True).ready()


def assert_the_real_cache(run, start, record_property):
    emulated = cache_gib(run.err.rpartition("non-default args")[2])
    record_property("cache_gib", (start.cache_gib, emulated))
    assert emulated == pytest.approx(start.cache_gib, abs=0.15)


def peak_bytes(rig):
    return rig.machine.cards.kind.total_bytes - rig.machine.least_free_bytes()


@pytest.mark.parametrize("name", ["defaults", "a fifth of the GPU", "nearly all of the GPU"])
def test_what_served_unchanged_does_so_with_the_same_cache_and_no_neighbour(card, name, record_property):
    start = h200.STARTS[name]
    run = serve(card, start.model, start.flags)
    assert card.complete([7] * 16000, prompt_logprobs=1) == 200
    assert len(card.events("attempt")) == 1 and "other process" not in run.said and "->" not in run.said
    assert_the_real_cache(run, start, record_property)


def test_a_huge_batch_fails_in_the_profile_run(card, record_property):
    start = h200.STARTS["a large batch"]
    run = serve(card, start.model, start.flags.replace("65536", "655360"))
    assert card.stages == ["profile"] and run.profile["max-num-batched-tokens"] == 65536
    assert_the_real_cache(run, start, record_property)


def test_a_pinned_cache_fails_in_autotuning_and_without_that_in_warm_up(card, record_property):
    """The real start found its model compiled. A compile leaves too much reserved for this cache to be allocated."""
    assert serve(card, "qwen3-8b", "").stop() == 0
    pinned = "--kv-cache-memory-bytes 131600000000"
    model = write_runnable_model(card.folder, "qwen3-8b")
    plain = card.serve(model, *DUMMY, *pinned.split(), "--no-enable-flashinfer-autotune", "--safe-lock", "all")
    assert plain.wait() == 4 and "attempt 1 ran out of memory warming up" in plain.said
    run = serve(card, "qwen3-8b", pinned)
    record_property("said", run.said)
    assert "attempt 1 ran out of memory in FlashInfer's autotuning" in run.said
    assert "is serving" in run.said and "enable-flashinfer-autotune" not in str(run.profile)
    assert run.profile["kv-cache-memory-bytes"] > 0.95 * 131600000000


def test_a_memory_limit_holds_under_load(card, record_property):
    serve(card, "qwen3-8b", "--enforce-eager --safe-memory 30GiB")
    for load in ("many_requests", "prompt_logprobs", "long_prompt"):
        assert http(card.port, *LOADS[load](card.context()), timeout=600)[0] == 200
    record_property("peak_gib", peak_bytes(card) / GIB)
    assert 28 * GIB < peak_bytes(card) <= 30 * GIB


def test_a_tuning_stays_within_its_memory_limit(card, record_property):
    model = write_runnable_model(card.folder, "qwen3-8b")
    words = [model, *DUMMY, "--enforce-eager", "--max-model-len", "8192", "--safe-memory", "50GiB"]
    assert card.safeserve("tune", *words, "-o", card.folder / "tuned.yaml", *card.address).wait() == 0
    record_property("peak_gib", peak_bytes(card) / GIB)
    assert 48 * GIB < peak_bytes(card) <= 50 * GIB
