import json
import re

import pytest
import yaml

from .rigs.harness import SAFESERVE, http

GIB = 2**30


def tune(rig, *words, model=None, **behaviour):
    world = json.loads(rig.environ.get("STANDIN", "{}"))
    rig.world(**world, behaviour=behaviour | {"requests": str(rig.folder / "requests")})
    run = rig.serve("tune", model or rig.model(), *words, "--output", "out.yaml")
    assert run.wait() == 0, run.said
    run.record = json.loads((rig.folder / "out.record.json").read_text())
    run.requests = [json.loads(line) for line in (rig.folder / "requests").read_text().splitlines()]
    return run


def test_a_fault_under_load_is_cured_pinned_and_proved_from_the_file(rig):
    rig.world(serving_factor=12)
    run = tune(rig, "--dtype", "bfloat16")
    profile, served = run.profile, run.record["served"]
    assert rig.launches[-1]["argv"][:2] == ["serve", "--config"] and len(rig.launches[-1]["argv"]) == 7
    assert (profile["host"], profile["port"], profile["dtype"]) == ("127.0.0.1", rig.port, "bfloat16")
    assert rig.port not in {request["port"] for request in run.requests}
    assert 5 * GIB < profile["kv-cache-memory-bytes"] == served["kv_cache_bytes"] and profile["max-num-seqs"] >= 64
    lines = {line.partition(":")[0]: line for line in run.profile_path.read_text().splitlines()}
    assert "while serving" in lines["max-num-batched-tokens"] and "of slack" in lines["kv-cache-memory-bytes"]
    existed_gib = float(re.search(r"the ([\d.]+) GiB that really existed", lines["kv-cache-memory-bytes"])[1])
    assert profile["kv-cache-memory-bytes"] / GIB == pytest.approx(0.97 * existed_gib, abs=0.01)
    assert (run.record["verified"], run.record["stress"]["not_exercised"]) == ("stressed", [])
    assert "tokens/s" in run.said and not rig.survivors
    rig.until_healthy(rig.spawn(rig.vllm, "serve", "--config", "out.yaml"))
    assert rig.complete([7] * 40959) == 200


@pytest.mark.slow
def test_spare_launches_try_to_win_capacity_back_and_a_failure_keeps_what_held(rig):
    rig.world(serving_factor=30)
    run = tune(rig)
    assert "trying larger limits" in run.said and "keeping the settings from before" in run.said
    rig.until_healthy(rig.spawn(rig.vllm, "serve", "--config", "out.yaml"))
    assert rig.complete([7] * (rig.context() - 1)) == 200


def test_the_probe_sends_the_worst_case_with_distinct_prompts(rig):
    bodies = [request["body"] for request in tune(rig, "--max-model-len", "4096", "--max-num-seqs", "40").requests]
    bodies = [body for body in bodies if not body.get("stream")]
    prompts = [tuple(prompt) for body in bodies if isinstance(body["prompt"], list) for prompt in body["prompt"]]
    assert max(map(len, prompts)) == 4095 and len({prompt[:8] for prompt in prompts}) == len(prompts)
    assert (
        sum(len(body["prompt"]) for body in bodies if body.get("top_k") and len(body["prompt"][0]) == 8) == 2 * 2 * 40
    )
    assert {len(body["prompt"]) for body in bodies if body.get("logprobs") == 20} == {20}
    assert not any("prompt_logprobs" in body for body in bodies)


def test_a_load_that_a_healthy_server_refuses_is_reported_and_is_no_failure(rig):
    run = tune(rig, "--safe-stress-prompt-logprobs", rejects_key="prompt_logprobs")
    assert len(rig.launches) == 2 and run.record["verified"] == "stressed"
    assert run.record["stress"]["not_exercised"][0].startswith("prompt logprobs: the server stayed healthy")
    assert "not this one" in run.record["stress"]["not_exercised"][0]


def test_a_server_that_takes_no_load_is_not_called_stressed(rig):
    assert tune(rig, rejects_requests=True).record["verified"] == "booted"


@pytest.mark.slow
def test_a_load_that_gets_no_answer_has_failed(rig):
    rig.world(behaviour={"request_seconds": 600})
    run = rig.serve("tune", rig.model(), "--safe-stress-seconds", "1")
    assert run.wait() == 1 and "got no answer" in run.said and not list(rig.store.glob("*.yaml"))


@pytest.mark.parametrize("how", ["hangs up", 500, 503])
def test_a_server_that_breaks_under_load_without_exiting_is_not_certified(rig, how):
    rig.world(behaviour={"api_breaks": [2, how]})
    run = rig.serve("tune", rig.model())
    assert run.wait() == 1 and "failed under full prefill" in run.said and not list(rig.store.glob("*.yaml"))


def test_the_proof_has_a_flag_whose_credential_the_profile_leaves_out(rig):
    (rig.folder / "c.yaml").write_text("model-loader-extra-config: {password: hush-hush}\n")
    run = tune(rig, "--config", "c.yaml", reads="--config")
    assert run.out.count("hush-hush") == len(rig.launches) == 2 and "hush-hush" not in str(rig.launches)
    assert "hush-hush" not in run.profile_path.read_text() and run.record["verified"] == "stressed"


@pytest.mark.slow
def test_pooling_models_get_inputs_and_vision_models_images(rig):
    assert {request["path"] for request in tune(rig, "--runner", "pooling").requests[1:3]} == {"/v1/embeddings"}
    rig.world(gib=48)
    run = tune(rig, model=rig.model(vision_config={"hidden_size": 64}))
    images = [request["body"] for request in run.requests if request["path"] == "/v1/chat/completions"]
    urls = {body["messages"][0]["content"][0]["image_url"]["url"] for body in images}
    assert len(urls) == len(images) > 0 and all(url.startswith("data:image/png;base64,iVBOR") for url in urls)


@pytest.mark.slow
def test_a_pinned_file_that_fails_is_remedied_and_proved_again(rig):
    oom = ['  File "x.py", line 1, in initialize_kv_cache', "RuntimeError: CUDA error: out of memory"]
    run = tune(rig, "--max-model-len", "4096", launches={"2": {"fails_with": oom}})
    assert {launch["argv"][1] for launch in rig.launches[1:]} == {"--config"} and len(rig.launches) > 2
    assert run.profile["kv-cache-memory-bytes"] < run.record["attempts"][1]["settings"]["kv_cache_bytes"]


def test_a_release_without_pinned_bytes_pins_the_utilization(rig):
    rig.world(version="0.8.5")
    profile = tune(rig, "--max-model-len", "4096").profile
    assert "kv-cache-memory-bytes" not in profile and profile["gpu-memory-utilization"] == 0.9


def test_the_revision_is_pinned(rig):
    snapshot = rig.folder / "hub/models--org--name/snapshots" / ("ab" * 20)
    snapshot.parent.mkdir(parents=True)
    rig.model().rename(snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    rig.environ["HF_HUB_CACHE"] = str(rig.folder / "hub")
    assert tune(rig, model="org/name", model_folder=str(snapshot)).profile["revision"] == snapshot.name


def test_an_output_that_replaces_the_users_own_file_keeps_a_copy(rig):
    (rig.folder / "out.yaml").write_text("api-key: hush-hush\n")
    assert "api-key" not in tune(rig, "--config", "out.yaml").profile
    assert (rig.folder / "out.yaml.bak").read_text() == "api-key: hush-hush\n"


def test_a_search_that_fails_leaves_an_existing_file_alone(rig):
    rig.world(gib=12)
    (rig.folder / "out.yaml").write_text("model: mine\n")
    assert rig.serve("tune", rig.model(), "--output", "out.yaml").wait() == 4
    assert yaml.safe_load((rig.folder / "out.yaml").read_text()) == {"model": "mine"}


@pytest.mark.slow
@pytest.mark.parametrize("again", [[], ["--safe-verify", "stress"]])
def test_verify_stress_tunes_once_and_then_serves(rig, again):
    rig.world(serving_factor=12)
    run = rig.serve(rig.model(), "--safe-verify", "stress").until("stress 1/")
    assert http(rig.port, "/health")[0] == 0
    assert run.ready().stop() == 0
    rig.journal.unlink()
    rig.serve(rig.model(), *again).ready()
    assert len(rig.launches) == 1 and rig.flag("--kv-cache-memory-bytes") and rig.complete([7] * 9000) == 200


@pytest.mark.slow
def test_verify_stress_does_not_tune_a_named_profile_that_has_held_the_load(rig):
    assert rig.serve("tune", rig.model(), "--max-model-len", "8192", "--output", "pinned.yaml").wait() == 0
    rig.journal.unlink()
    said = rig.serve("--safe-profile", "pinned.yaml", "--safe-verify", "stress").ready().said
    assert len(rig.launches) == 1 and "stress 1/" not in said


def test_the_proof_starts_with_the_users_own_limit_on_open_files(rig):
    run = rig.spawn("bash", "-c", 'ulimit -Sn 777; exec "$@"', "bash", SAFESERVE, "tune", rig.model(), *rig.address)
    assert run.wait() == 0 and [launch["open_files"] for launch in rig.launches] == [777, 777]
