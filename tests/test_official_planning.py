"""What `plan` measures and prints, tried on the official vLLM. The GPU is emulated."""

import re
import shlex

import pytest

from .rigs import official
from .rigs.harness import free_port, http
from .rigs.models import write_model
from .rigs.runnable_models import write_runnable_model

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GIB = 2**30


def test_measuring_a_folder_without_weights_on_the_emulated_gpu(real):
    real.emulate(gib=20)
    model = write_runnable_model(real.folder, "qwen3-8b")
    run = real.safeserve("plan", model, "--enforce-eager", "--measure", "--json")
    plan = run.json()
    logged = re.findall(r"Maximum concurrency for ([\d,]+) tokens per request: ([\d.]+)x", run.err)[-1]
    assert plan["measured"] and plan["verdict"] == "fits_with_changes" and real.stages == ["kv_too_small"]
    assert plan["budget"]["weights_bytes"] / GIB == pytest.approx(15.27, abs=0.1)
    tokens = int(logged[0].replace(",", "")) * float(logged[1])
    assert plan["budget"]["kv_cache_bytes"] == pytest.approx(tokens * 147456, rel=0.03)
    assert "dummy" not in plan["command"] and "load-format" not in run.profile
    trials, start = len(real.events("attempt")), real.serve(real.model("qwen3-8b"), "--enforce-eager").ready()
    assert real.completion(model) and len(real.events("attempt")) == trials + 1
    assert "'load_format': 'dummy'" not in start.out + start.err


def test_measuring_a_folder_without_weights_on_the_cpu(real):
    real.environ |= official.plain_cpu()
    words = ["--max-model-len", "2048", "--enforce-eager", "--kv-cache-memory-bytes", "100M"]
    plan = real.safeserve(
        "plan", write_model(real.folder, "qwen3-0.6b", num_hidden_layers=2), *words, "--measure", "--json"
    ).json()
    assert plan["measured"] and plan["verdict"] == "fits" and plan["max_concurrency"] == pytest.approx(6.2, abs=0.1)
    assert plan["budget"]["kv_cache_bytes"] == 100 * 2**20


def test_two_servers_started_together_answer_with_the_commands_of_plan(real):
    real.emulate("RTX 5000 Ada")
    real.foresee()
    models, ports = [real.model(name) for name in ("qwen3-8b", "qwen3-0.6b")], [free_port(), free_port()]
    words = [
        [one, "--max-model-len", "8K", "--enforce-eager", "--host", "127.0.0.1", "--port", at]
        for one, at in zip(models, ports, strict=True)
    ]
    plan = real.safeserve("plan", *words[0], "+", *words[1], "--json").json()
    runs = [real.safeserve(*shlex.split(server["command"])[1:]) for server in plan["servers"]]
    for run, model, real.port in zip(runs, models, ports, strict=True):
        assert run.ready() and real.completion(model)
    assert real.stages == []
    assert any("waiting for" in run.said for run in runs)


def test_a_server_started_for_a_workload_holds_it_by_its_own_metrics(real):
    real.emulate()
    real.foresee()
    users, tokens, model = 24, 1024, real.small_model()
    workload = ["--safe-concurrency", users, "--safe-typical-len", tokens, "--safe-memory", "needed"]
    real.serve(model, "--max-model-len", "8K", "--no-enable-prefix-caching", *workload).ready()

    def metric(name):
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)", http(real.port, "/metrics")[1], re.MULTILINE)[1])

    # One request holds all the prompts, so that they reach the engine together.
    body = {"prompt": [[7] * (tokens - 400)] * users, "max_tokens": 400, "ignore_eos": True}
    before = metric("iteration_tokens_total_count")
    assert http(real.port, "/v1/completions", body, timeout=300)[0] == 200
    # A request that had to wait for another's cache would take 400 more steps.
    assert 400 <= metric("iteration_tokens_total_count") - before < 500
    assert metric("num_preemptions_total") == 0 and metric("generation_tokens_total") >= 400 * users
