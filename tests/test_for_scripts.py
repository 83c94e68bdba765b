"""What scripts read and rely on: structured JSON, keyword arguments, and waiting for the last server to leave."""

import json
import shlex
import time

import pytest
import yaml

from .rigs.harness import free_port
from .rigs.nvml import StubGpu
from .test_sharing import share


def events(rig, name):
    found = map(json.loads, (rig.folder / "events").read_text().splitlines())
    return [event for event in found if event["event"] == name]


def test_a_plan_and_its_options_have_their_commands_as_lists(rig):
    words = [rig.model(), "--chat-template", "two\nlines $(x)", "--max-model-len", "40K", "--api-key", "sk-hunter2"]
    plan = rig.call("plan", *words, "--gpu", "H100", "--gpu", "L4", "--json").json()
    for one in (plan, *plan["options"]):
        assert one["argv"][:3] == ["vllm", "serve", str(words[0])] and "two\nlines $(x)" in one["argv"]
        assert one["secrets"] == ["VLLM_API_KEY"] and "hunter2" not in json.dumps(one)
    plain = rig.call("plan", rig.model(), "--gpu", "L4", "--json").json()
    assert plain["argv"] == shlex.split(plain["command"]) and plain["variables"] == {}
    assert rig.call("plan", rig.model(), "--gpu", "T4", "--json").json()["argv"] is None


def test_changes_have_their_values_as_numbers_switches_or_null(rig):
    words = ["--gpu", "L4", "--vllm-version", "0.30.0", "--json"]
    changes = rig.call("plan", rig.model("qwen3-32b-awq"), *words).json()["changes"]
    values = {change["knob"]: (change["old_value"], change["new_value"]) for change in changes}
    assert values == {"max_model_len": (40960, None), "eager": (False, True)}
    assert values["eager"][1] is True
    pinned = ["--max-model-len", "8192", "--kv-cache-memory-bytes", "12G"]
    changes = rig.call("plan", rig.model(), *pinned, *words).json()["changes"]
    (cache,) = (change for change in changes if change["knob"] == "kv_cache_bytes")
    assert cache["old_value"] == 12 * 2**30 > cache["new_value"] > 2**30


@pytest.mark.slow
@pytest.mark.parametrize("has_nvml", [True, False], ids=["refused", "failed"])
def test_giving_up_lists_ways_out_that_work_and_so_does_the_next_run(rig, has_nvml):
    rig.world(gib=12, count=2)
    if has_nvml:
        rig.gpus(StubGpu(12), StubGpu(12))
    for _ in range(2):
        assert rig.serve(rig.model(), "--safe-events", "events").wait() in (3, 4)
    first, second = (event["ways_out"] for event in events(rig, "gave_up"))
    way = next(way for way in first if "--tensor-parallel-size" in way["flags"])
    assert first == second and rig.serve(rig.model(), *way["flags"]).ready()


def test_the_next_thing_to_try_is_a_way_out_and_any_other_error_has_none(rig):
    rig.world(gib=20)
    assert rig.serve(rig.model(), "--safe-attempts", "1", "--safe-events", "events").wait() == 4
    assert rig.serve(rig.model(), "--port", "x", "--max-num-seqs", "x", "--safe-events", "events").wait() == 2
    (way,), none = (event["ways_out"] for event in events(rig, "gave_up"))
    assert "--max-model-len" in way["flags"] and shlex.join(way["flags"]) in way["text"] and none == []


def test_keyword_arguments_have_real_types_and_none_of_the_servers_flags(rig):
    config = {"model": "org/7", "revision": 1234567, "max-model-len": "32K", "gpu-memory-utilization": "0.8"}
    config |= {"no-enable-prefix-caching": True, "served-model-name": [7], "cudagraph-capture-sizes": [1, 8]}
    config |= {"compilation-config.cudagraph_mode": "PIECEWISE", "hf-overrides": {"a": {"b": 1}}, "dtype": "auto"}
    config |= {"port": 8001, "tool-call-parser": "hermes", "api-key": "sk-hunter2", "hf-token": "hf_hunter2"}
    (path := rig.folder / "own.yaml").write_text('# needs variable: MAX_JOBS="2"\n' + yaml.safe_dump(config))
    run = rig.call("profile", "export", path, "--format", "kwargs")
    assert run.json() == {
        "model": "org/7", "revision": "1234567", "max_model_len": 32768, "gpu_memory_utilization": 0.8,
        "enable_prefix_caching": False, "served_model_name": ["7"], "cudagraph_capture_sizes": [1, 8],
        "compilation_config": {"cudagraph_mode": "PIECEWISE"}, "hf_overrides": {"a": {"b": 1}}, "dtype": "auto",
    }  # fmt: skip
    named = ("--port", "--tool-call-parser", "--api-key", "MAX_JOBS=2", "HF_TOKEN")
    assert all(name in run.err for name in named) and "hunter2" not in run.out + run.err


@pytest.mark.slow
def test_keyword_arguments_keep_the_batch_that_the_server_had_by_default(rig):
    rig.gpus(StubGpu(24))
    path = rig.serve(rig.model(), "--max-model-len", "8K").ready().profile_path
    run = rig.call("profile", "export", path, "--format", "kwargs")
    assert run.json()["max_num_batched_tokens"] == 2048 and "max_num_batched_tokens is added" in run.err


def beside_the_last_server(rig, *words):
    share(rig)
    last = rig.serve(rig.model("qwen3-0.6b"), "--max-model-len", "4K", "--safe-memory", "6GiB").ready()
    return last, lambda: rig.serve(rig.model("qwen3-4b"), "--max-model-len", "64K", *words)


@pytest.mark.slow
def test_a_start_waits_for_the_last_server_to_give_back_its_memory_and_its_port(rig):
    last, start = beside_the_last_server(rig, "--safe-wait-for-gpu", "60")
    run = start().until("waiting up to 1 min")
    time.sleep(0.5)
    assert len(rig.launches) == 1 and last.stop() == 0
    assert "the GPU has room after" in run.ready().said and rig.context() == 65536 and len(rig.launches) == 2


@pytest.mark.slow
def test_a_neighbour_that_stays_is_fitted_beside_after_the_wait(rig):
    _, start = beside_the_last_server(rig, "--safe-wait-for-gpu", "0.5")
    rig.port = free_port()
    assert start().ready().said.count("starting with what is free") == 1 and rig.complete() == 200


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        (StubGpu(24, used_gib=6), ["--safe-memory", "50%"]),
        (StubGpu(24, used_gib=2, holders=[(1, 2, True)]), []),
        (None, []),
    ],
    ids=["it fits anyway", "a desktop", "no NVML"],
)
def test_nothing_is_waited_for_that_would_change_nothing(rig, gpu, words):
    if gpu:
        rig.gpus(gpu)
    run = rig.serve(rig.model("qwen3-0.6b"), *words, "--safe-wait-for-gpu", "600").ready()
    assert "waiting up to" not in run.said and ("--safe-wait-for-gpu cannot be applied" in run.said) is (gpu is None)
