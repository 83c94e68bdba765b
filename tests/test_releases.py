"""The common failures on each official release, on an emulated RTX 4090. Every command fails by itself.

`scripts/test` runs them on the newest release, and `scripts/test --releases` on the older ones too.
"""

import os

import pytest

from safeserve.engine.release import Feature, Release

from .rigs import official
from .rigs.official_rig import NO_HEADROOM, oracle

pytestmark = [pytest.mark.vllm, pytest.mark.releases, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GIB = 2**30
MOST_LAUNCHES = 4
SHORT_CONTEXT = ["--max-model-len", "8192"]
EAGER = "--enforce-eager"
# Each release logs this in its own way, and a remedy must neither lose it nor add vLLM's internal fields to it.
PIECEWISE = ["--compilation-config", '{"cudagraph_mode": "PIECEWISE"}']
REAL_ERROR = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate"


@pytest.fixture(scope="module")
def configure(release, tmp_path_factory):
    """What this release's parser and configuration make of a command, without the cost of a start."""
    with official.emulated(release=release) as machine:
        environ = official.on(machine, os.environ, tmp_path_factory.mktemp("compiled"))
        with oracle("parser_oracle.py", environ, release) as ask:
            yield lambda words, variables: ask({"ask": "configure", "words": words, "variables": variables})


def check_the_recovery(real, model, stage):
    assert real.completion(model) and real.stages[0] == stage, real.runs[0].said
    assert len(real.events("attempt")) <= MOST_LAUNCHES, real.runs[0].said


def check_the_advice(real, configure, words):
    """vLLM accepts the first remedy that `diagnose` prints for the log of each failed launch."""
    failed = sorted(real.store.rglob("*attempt-*.log"))[: len(real.stages)]
    for log, seen in zip(failed, real.stages, strict=True):
        report = real.safeserve("diagnose", log, "--json").json()
        assert (report["stage"], report["vllm_version"]) == (seen, real.release)
        first = report["remedies"][0]
        assert first["flags"] or first["variables"], first
        config = configure([*map(str, words), *first["flags"]], first["variables"])
        assert config["error"] is None, first
        if PIECEWISE[0] in words and EAGER not in first["flags"]:
            assert config["cudagraph_mode"] == "PIECEWISE", first


def recover(real, configure, flags, stage):
    words = [real.small_model(), *flags]
    run = real.serve(*words, merged=True).ready()
    check_the_recovery(real, words[0], stage)
    check_the_advice(real, configure, words)
    return run


def test_the_check_of_a_remedy_refuses_what_vllm_refuses(real, configure):
    model = str(real.small_model())
    assert configure([model, *PIECEWISE], {}) == {"error": None, "cudagraph_mode": "PIECEWISE"}
    assert "unrecognized arguments" in configure([model, "--no-such-flag"], {})["error"]
    assert "derived max_model_len" in configure([model, "--max-model-len", "99999"], {})["error"]


def test_a_small_cache_and_then_a_clean_stop(real, configure):
    real.emulate(gib=5)
    run = recover(real, configure, [EAGER], "kv_too_small")
    failures = real.stages
    assert run.stop() == 0 and real.stages == failures
    assert real.safeserve("diagnose", run.err_path, "--json").json()["stage"] == "none"


def test_a_neighbour(real, configure):
    real.emulate().add_neighbour(4 * GIB)
    # An extensible cache would make room for the neighbour by itself.
    sized_in_advance = (
        ["--no-enable-extensible-kv-cache"] if Release.parse(real.release).has(Feature.EXTENSIBLE_CACHE) else []
    )
    recover(real, configure, [EAGER, *sized_in_advance], "free_memory")


def test_an_oom_in_the_profile_run(real, configure):
    real.emulate(gib=8)
    run = recover(real, configure, [EAGER, *SHORT_CONTEXT, "--max-num-batched-tokens", "131072"], "profile")
    assert REAL_ERROR in run.err


def test_an_oom_in_capture_and_then_plain_vllm_boots_the_profile(real, configure):
    real.emulate()
    large_graphs = ["--compilation-config", '{"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [8, 32768]}']
    flags = [*SHORT_CONTEXT, "--max-num-batched-tokens", "32768", "--kv-cache-memory-bytes", "21800M", *large_graphs]
    run = recover(real, configure, flags, "graph_capture")
    assert REAL_ERROR in run.err and run.stop() == 0 and "enforce-eager" not in run.profile
    real.until_healthy(real.spawn(real.vllm, "serve", "--config", run.profile_path))
    assert real.complete() == 200 and real.context() == run.profile["max-model-len"]


def test_a_sampler_oom_in_warm_up(real, configure):
    real.emulate()
    flags = [EAGER, *SHORT_CONTEXT, "--max-num-seqs", "1024", "--kv-cache-memory-bytes", "21800M"]
    run = recover(real, configure, flags, "warmup")
    assert REAL_ERROR in run.err and 'sampler.py", line' in run.err


def test_an_oom_while_serving(real, configure):
    real.emulate()
    words = [real.small_model(), *SHORT_CONTEXT, *NO_HEADROOM]
    run, starts = real.serve(*words, merged=True).ready(), 1
    while real.complete([7] * 4000, prompt_logprobs=1) != 200:
        starts += 1
        run.ready(starts)
    assert REAL_ERROR in run.err
    check_the_recovery(real, words[0], "serving")
    check_the_advice(real, configure, words)
