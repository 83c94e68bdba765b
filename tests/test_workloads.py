"""Planning and serving for a number of users, and choosing hardware. Every size is simulated or estimated."""

import json
import re
import shlex

import pytest

from safeserve.budget.cards import CATALOGUE, find_card

from .rigs.nvml import StubGpu

WORKLOAD = ["--max-model-len", "32K", "--safe-concurrency", "32", "--safe-typical-len", "8K"]
ONE_USER = ["--safe-concurrency", "1"]


def plan(rig, *words, shape="qwen3-32b"):
    return rig.call("plan", rig.model(shape), *words, "--json")


def test_the_fewest_gpus_that_keep_the_context_come_first_and_their_command_fits(rig):
    first, second = plan(rig, "--gpu", "L4", "--gpu", "H100", *WORKLOAD).json()["options"]
    assert (first["gpu"], first["count"], first["max_model_len"]) == ("H100 80GB", 2, 32768)
    assert first["flags"] == ["--tensor-parallel-size", "2"] and first["typical_concurrency"] >= 32
    assert (second["gpu"], second["count"]) == ("L4", 8)
    assert plan(rig, "--gpu", "H100", *WORKLOAD, *first["flags"], "--strict").wait() == 0


def test_any_card_gives_a_table_with_a_command_for_each_row(rig):
    counts = [option["count"] for option in plan(rig, "--gpu", "any", *WORKLOAD).json()["options"]]
    assert len(counts) > 40 and counts == sorted(counts) and counts[0] == 1
    run = rig.safeserve("plan", rig.model("qwen3-32b"), "--gpu", "any", *WORKLOAD)
    assert run.wait() == 0 and run.out.count("vllm serve") == len(re.findall(r"32,768 +\d+ +\w", run.out)) > 5


def test_a_narrower_split_is_a_row_only_where_it_needs_no_lower_limits(rig):
    options = plan(rig, "--gpu", "any", "--max-model-len", "32K", shape="qwen3-14b").json()["options"]
    staged = [one["flags"] for one in options if one["count"] <= 8 and "--pipeline-parallel-size" in one["flags"]]
    assert staged and all(flag.endswith("-parallel-size") for flags in staged for flag in flags[::2])


def test_each_card_can_be_named_as_the_list_shows_it(rig):
    listed = rig.call("plan", "--gpu", "list")
    assert listed.wait() == 0
    names = [line.split("  ")[0] for line in listed.out.splitlines()]
    assert "GB10 (DGX Spark)" in names and tuple(map(find_card, names)) == CATALOGUE


def test_a_plan_warns_once_of_a_flag_that_vllm_lacks(rig):
    flags = ["--max-modle-len", "8", "--frobnicate", "--vllm-version", "0.35.0"]
    checks = plan(rig, "--gpu", "H100", *flags).json()["checks"]
    found = [(check["name"], check["message"].split()[0]) for check in checks if check["name"] != "uncertain"]
    assert found == [("typo", "--max-modle-len"), ("flag", "--frobnicate")]


def test_a_card_that_cannot_run_the_dtype_is_no_option(rig):
    options = plan(rig, "--gpu", "T4", "--gpu", "L4", "--dtype", "bfloat16", shape="qwen3-8b").json()["options"]
    assert {option["gpu"] for option in options} == {"L4"}


def test_a_gpu_that_holds_only_fewer_users_is_told_how_many_of_it_hold_them_all(rig):
    run = plan(rig, "--gpu", "L40S", *WORKLOAD, shape="qwen3-32b-awq")
    found, other_hardware = run.json(), run.json()["alternatives"][-1]
    assert run.wait() == 3 and re.search(r"--safe-concurrency=(9|1\d) ", shlex.join(found["next"]))
    assert "other hardware" in other_hardware["text"] and other_hardware["flags"][0] == "--tensor-parallel-size"


def test_one_user_gets_context_in_place_of_sequences(rig):
    many, one = (plan(rig, "--gpu", "4090", *words, shape="qwen3-32b-awq").json() for words in ([], ONE_USER))
    assert one["max_model_len"] > 1.2 * many["max_model_len"] and "--max-num-seqs" in one["next"]
    assert "--enforce-eager" not in one["next"]


def test_requests_with_sliding_windows_share_the_steps_in_flight(rig):
    words = ["--gpu", "L4", "--max-model-len", "4500", "--safe-typical-len", "4500"]
    model = rig.model("gemma2-9b", sliding_window=128, num_hidden_layers=20)
    found = rig.call("plan", model, *words, "--json").json()
    # A token takes 8 KiB in each of ten global and ten sliding layers. Two steps of 2,048 tokens are in flight.
    tokens = found["budget"]["kv_cache_bytes"] / (10 * 8192)
    assert found["typical_concurrency"] == pytest.approx((tokens - 4096) / (4544 + 192), rel=0.01)
    assert found["max_concurrency"] == pytest.approx(tokens / (4544 + 4288), rel=0.01)  # as vLLM logs it
    users = str(int(found["typical_concurrency"] * 0.9))
    assert rig.call("plan", model, *words, "--safe-concurrency", users, "--strict").wait() == 0


def test_strict_fails_a_command_that_needs_changes(rig):
    words = ["--gpu", "L4", "--max-model-len", "40960"]
    assert [plan(rig, *words, *strict, shape="qwen3-8b").wait() for strict in ([], ["--strict"])] == [0, 3]


def test_all_replicas_count(rig):
    one, four = (plan(rig, "--gpu", "H100", *WORKLOAD, "-dp", size).json() for size in ("1", "8"))
    assert four["typical_concurrency"] == pytest.approx(8 * 4 * four["max_concurrency"], rel=0.01)
    assert one["verdict"] == "does_not_fit" != four["verdict"]


def test_plan_warns_of_what_vllm_would_reject(rig):
    checks = plan(rig, "second", "--no-such-thing", "1", "--gpu", "H200").json()["checks"]
    assert {"'second'", "--no-such-thing"} <= {word for check in checks for word in check["message"].split()}


def test_plan_needs_no_api_key(rig):
    saved = rig.serve(rig.model(), "--api-key", "s3cret-key").ready().profile_path
    assert rig.call("plan", "--safe-profile", saved, "--gpu", "H100", "--json").json()["verdict"] == "fits"


def test_a_server_keeps_its_context_when_the_typical_requests_fit(rig):
    words = [rig.model(), "--max-model-len", "32K", "--safe-typical-len", "2K", "--safe-concurrency"]
    rig.serve(*words, "16").ready().stop()
    assert len(rig.launches) == 1
    run = rig.serve(*words, "64")
    assert run.wait() == 4 and "64 requests of 2,048 tokens" in run.said


def test_the_default_limit_on_sequences_does_not_hold_a_workload_back(rig):
    rig.gpus(StubGpu(24))
    run = rig.serve(rig.model("qwen3-0.6b"), "--safe-typical-len", "256", "--safe-concurrency", "300").ready()
    assert rig.flag("--max-num-seqs") == "300" and "300" in shlex.split(run.said.splitlines()[-1])


def test_a_command_that_cannot_start_has_no_layout(rig):
    for words in (["--max-model-len", "200K"], ["--safe-typical-len", "100K"]):
        run = plan(rig, "--gpu", "L4", "--gpu", "H200", *words)
        assert run.wait() == 3 and not run.json().get("options")


def test_layouts_keep_a_lock_and_strict_ignores_the_order_of_the_cards(rig):
    cards = ["--gpu", "H200", "--gpu", "L4"]
    locked = plan(rig, *cards, "--safe-lock", "tensor-parallel-size").json()["options"]
    assert locked and not any("--tensor-parallel-size" in option["flags"] for option in locked)
    assert plan(rig, *cards, "--strict").wait() == plan(rig, *cards[2:], *cards[:2], "--strict").wait() == 0


def test_a_model_without_a_cache_has_layouts(rig, tmp_path):
    config = {"model_type": "bert", "architectures": ["BertModel"], "hidden_size": 768, "num_hidden_layers": 12}
    config |= {
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "vocab_size": 30522,
        "max_position_embeddings": 512,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = rig.call("plan", tmp_path, "--gpu", "L4", "--gpu", "T4", "--json").json()["options"]
    assert [(option["gpu"], option["count"]) for option in options] == [("T4", 1), ("L4", 1)]
