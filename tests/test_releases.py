"""The common failures on each official release. The GPU, and so every size here, is simulated.

`scripts/test` runs them on the newest release, and `scripts/test --releases` on the older ones too.
"""

import os

import pytest

from .rigs import official
from .rigs.official_rig import oracle

pytestmark = [pytest.mark.vllm, pytest.mark.releases, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
MOST_LAUNCHES = 3
SHORT_CONTEXT = ["--max-model-len", "8192"]
# Each release logs this in its own way, and a remedy must neither lose it nor add vLLM's internal fields to it.
PIECEWISE = ["--compilation-config", '{"cudagraph_mode": "PIECEWISE"}']
LONG_PROMPT = [7] * 4000


@pytest.fixture(scope="module", params=official.RELEASES)
def release(request):
    if request.param != official.RELEASES[0] and not request.config.getoption("--releases"):
        pytest.skip("needs an older vLLM: run scripts/test --releases")
    return request.param


@pytest.fixture(scope="module")
def configure(release):
    """What this release's parser and configuration make of a command, without the cost of a start."""
    with oracle(
        "parser_oracle.py", os.environ | official.installed(release) | official.simulated_gpu(), release
    ) as ask:
        yield lambda words, variables: ask({"ask": "configure", "words": words, "variables": variables})


@pytest.fixture
def sized_in_advance(release):
    """Flags for a cache that is sized before warm-up. An extensible one makes room for a neighbour or the sampler."""
    return ["--no-enable-extensible-kv-cache"] if release == "0.35.0" else []


def check_the_recovery(real, model, stage):
    assert real.completion(model) and real.stages[0] == stage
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
        if PIECEWISE[0] in words and "--enforce-eager" not in first["flags"]:
            assert config["cudagraph_mode"] == "PIECEWISE", first


def test_the_check_of_a_remedy_refuses_what_vllm_refuses(real, configure):
    model = str(real.on())
    assert configure([model, *PIECEWISE], {}) == {"error": None, "cudagraph_mode": "PIECEWISE"}
    assert "unrecognized arguments" in configure([model, "--no-such-flag"], {})["error"]
    assert "derived max_model_len" in configure([model, "--max-model-len", "99999"], {})["error"]


def test_a_small_cache_and_then_a_clean_stop(real, configure):
    words = [real.on(gib=20), *PIECEWISE]
    run = real.serve(*words, merged=True).ready()
    check_the_recovery(real, words[0], "kv_too_small")
    failures = real.stages
    assert run.stop() == 0 and real.stages == failures
    assert real.safeserve("diagnose", run.err_path, "--json").json()["stage"] == "none"
    check_the_advice(real, configure, words)


def test_a_neighbour(real, configure, sized_in_advance):
    words = [real.on(neighbour_gib=4), *sized_in_advance]
    real.serve(*words).ready()
    check_the_recovery(real, words[0], "free_memory")
    check_the_advice(real, configure, words)


def test_an_oom_in_capture_and_then_plain_vllm_boots_the_profile(real, configure):
    words = [real.on(graph_mib=200, graph_estimate_ratio=0.1), *SHORT_CONTEXT, *PIECEWISE]
    run = real.serve(*words).ready()
    check_the_recovery(real, words[0], "graph_capture")
    assert run.stop() == 0 and "enforce-eager" not in run.profile
    real.until_healthy(real.spawn(real.vllm, "serve", "--config", run.profile_path))
    assert real.completion(words[0]) and real.context() == run.profile["max-model-len"]
    check_the_advice(real, configure, words)


def test_a_sampler_oom_in_warm_up(real, configure, sized_in_advance):
    words = [real.on(warmup_factor=6), *SHORT_CONTEXT, *sized_in_advance]
    run = real.serve(*words).ready()
    assert 'sampler.py", line' in run.out + run.err
    check_the_recovery(real, words[0], "warmup")
    check_the_advice(real, configure, words)


def test_an_oom_while_serving(real, configure):
    words = [real.on(gib=26, serving_factor=20), *PIECEWISE]
    run = real.serve(*words).ready()
    starts = 1
    while real.complete(LONG_PROMPT) != 200:
        starts += 1
        run.ready(starts)
    check_the_recovery(real, words[0], "serving")
    check_the_advice(real, configure, words)
