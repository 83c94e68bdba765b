"""The loop, through real processes on the stand-in."""

import json
import re
import time

import pytest

from .rigs.harness import http, wait_for
from .rigs.nvml import StubGpu
from .rigs.standin.narration import traceback

RACE = traceback("determine_available_memory", "AssertionError: Error in memory profiling.")
LONG_PROMPT = [7] * 4000


@pytest.mark.parametrize(
    ("world", "flags", "stage"),
    [
        ({"gib": 20}, "", "too small a KV cache"),
        ({"gib": 20, "version": "0.11.0"}, "", "too small a KV cache"),
        ({"gib": 20, "behaviour": {"quiet": True}}, "", "too small a KV cache"),
        ({}, "--max-num-batched-tokens 48000 --gpu-memory-utilization 0.8", "no memory left"),
        ({"neighbour_gib": 4, "no_virtual_memory": True}, "", "too little memory free"),
        ({"forward_factor": 60}, "", "in the profile run"),
        ({}, "--kv-cache-memory-bytes 12G", "allocating the KV cache"),
        ({"graph_mib": 200}, "", "capturing CUDA graphs"),
        ({"graph_mib": 65, "version": "0.15.1"}, "--max-model-len 8192", "capturing CUDA graphs"),
        ({"warmup_factor": 4, "version": "0.30.0"}, "--max-model-len 8192", "warming up"),
    ],
)
def test_one_remedy_cures_each_stage_and_plain_vllm_boots_the_profile(rig, world, flags, stage):
    rig.world(**world)
    run = rig.serve(rig.model(), *flags.split()).ready()
    assert stage in run.said and " -> " in run.said
    assert len(rig.launches) == 2 and rig.complete() == 200
    assert run.stop() == 0 and not rig.survivors
    assert "enforce-eager" not in run.profile and isinstance(run.profile["max-model-len"], int)
    rig.until_healthy(rig.spawn(rig.vllm, "serve", "--config", run.profile_path))
    assert rig.context() == run.profile["max-model-len"]


def test_a_working_command_reaches_vllm_word_for_word(rig):
    words = [str(rig.model()), "--max_model_len=4k", "--flag-from-2030", "a b", "$(x)", *rig.address]
    rig.safeserve("serve", *words[:2], "--safe-attempts", "3", *words[2:]).ready()
    assert [launch["argv"] for launch in rig.launches] == [["serve", *words]]


def test_a_model_named_only_in_yaml_recovers(rig):
    rig.world(gib=20)
    (rig.folder / "c.yaml").write_text(f"model: {rig.model()}\nenforce_eager: false\n")
    run = rig.serve("--config", "c.yaml").ready()
    assert "write `no-enforce-eager: true`" in run.said and rig.context() < 40960


def test_the_floor_holds_even_when_vllm_fits_the_context(rig):
    rig.world(gib=20)
    rig.serve(rig.model(), "--safe-min-len", "20000").ready()
    assert rig.context() >= 20000


def test_concurrency_is_enforced_on_a_start_that_vllm_accepts(rig):
    run = rig.serve(rig.model(), "--safe-concurrency", "4").ready()
    assert rig.context() > 9000 and len(rig.launches) == 2
    assert json.loads(run.profile_path.with_suffix(".record.json").read_text())["served"]["max_concurrency"] >= 4


def test_a_flag_that_vllm_rejects_is_withdrawn(rig):
    rig.world(graph_mib=200, behaviour={"rejects": ["--compilation-config"]})
    run = rig.serve(rig.model(), "--safe-lock", "max-num-seqs").ready()
    assert "withdrawn" in run.said and rig.flag("--compilation-config") is None and rig.flag("--compilation-config", 1)


def test_auto_is_replaced_by_a_number_where_it_is_rejected(rig):
    rig.world(gib=20, behaviour={"launches": {"2": {"fails_with": ["vllm: error: argument --max-model-len: bad"]}}})
    rig.serve(rig.model()).ready()
    assert rig.flag("--max-model-len", 1) == "auto" and rig.flag("--max-model-len").isdecimal()


def test_a_profiling_race_is_retried_unchanged_once(rig):
    rig.world(behaviour={"fails_with": RACE})
    assert rig.serve(rig.model()).wait() == 4
    first, second = rig.launches
    assert first["argv"] == second["argv"]


@pytest.mark.slow
def test_a_start_that_has_failed_and_hangs_is_ended(rig):
    rig.world(gib=20, behaviour={"hangs_after_failure": True, "workers": ["stubborn"]})
    rig.serve(rig.model()).ready()
    first, second = rig.launches
    assert second["time"] - first["time"] < 15  # The promise is 10 s from the declaration, on a machine not shared.


@pytest.mark.slow
def test_the_words_of_an_oom_alone_do_not_end_a_start(rig):
    noise = b"torch.OutOfMemoryError: CUDA out of memory.\n".hex()
    rig.world(behaviour={"raw": [[2, noise]], "busy_seconds": 6})
    rig.serve(rig.model(), "--safe-stall-timeout", "2").ready()
    assert len(rig.launches) == 1


@pytest.mark.parametrize("death", ["exit", "503"])
def test_an_oom_while_serving_is_cured_and_the_profile_corrected(rig, death):
    rig.world(serving_factor=12, behaviour={"on_engine_death": death})
    run = rig.serve(rig.model()).ready()
    assert rig.complete(LONG_PROMPT) == 500
    run.ready(2)
    assert rig.complete(LONG_PROMPT) == 200 and rig.context() == 40960
    assert run.profile["max-num-batched-tokens"] < 2048 and len(list(rig.store.glob("*.yaml"))) == 1


@pytest.mark.slow
def test_text_in_a_request_restarts_nothing_and_blames_nothing(rig):
    rig.world(behaviour={"echoes_prompts": True})
    run = rig.serve(rig.model()).ready()
    forged = traceback("run_busy_loop", "torch.OutOfMemoryError: CUDA out of memory.", "EngineCore failed to start.")
    assert rig.complete("\n".join(forged)) == 200
    time.sleep(14)
    assert rig.complete() == 200 and len(rig.launches) == 1
    rig.complete(crash="RuntimeError: a bug")
    assert run.wait() == 1 and "a bug" in run.said and len(rig.launches) == 1


@pytest.mark.slow
def test_a_hung_engine_that_still_looks_healthy_is_restarted(rig):
    rig.world(serving_factor=12, behaviour={"on_engine_death": "hang"})
    run = rig.hurried(rig.model()).ready()
    http(rig.port, "/v1/completions", {"prompt": LONG_PROMPT}, timeout=0.2)
    run.ready(2)
    assert rig.complete(LONG_PROMPT) == 200


@pytest.mark.slow
def test_restarts_are_counted_afresh_after_a_spell_of_health(rig):
    run = rig.hurried(rig.model(), "--max-model-len", "4096", "--safe-restarts", "1").ready()
    for servers in (2, 3):
        time.sleep(1.2)
        rig.complete(crash="torch.OutOfMemoryError: CUDA out of memory.")
        run.ready(servers)
    assert len(rig.launches) == 3


@pytest.mark.slow
def test_sustained_preemption_is_reported_once(rig):
    rig.world(behaviour={"preemptions": 50})
    run = rig.hurried(rig.model()).until("the KV cache stays full")
    time.sleep(2.5)
    assert run.said.count("the KV cache stays full") == 1 and "--max-num-seqs" in run.said


def test_events_show_requested_against_served(rig):
    rig.world(gib=20)
    rig.serve(
        rig.model(), "--safe-events", "events", "--safe-lock", "max-num-seqs,max-num-batched-tokens,-cc"
    ).ready().stop()
    events = [json.loads(line) for line in (rig.folder / "events").read_text().splitlines()]
    assert [event["event"] for event in events] == ["attempt", "diagnosis", "remedy", "attempt", "ready", "stopped"]
    ready = events[4]
    assert (ready["degraded"], ready["changed"], ready["requested"]["max_model_len"]) == (
        True,
        ["max_model_len"],
        40960,
    )
    assert ready["served"]["max_model_len"] == 16384 and events[1]["stage"] == "kv_too_small"


def test_a_server_with_the_settings_asked_for_is_not_degraded(rig):
    run = rig.serve(rig.model(), "--safe-events", "-").ready()
    assert wait_for(lambda: '"degraded": false' in run.err)


def test_a_server_that_works_is_not_ended_for_better_settings(rig):
    rig.world(version="0.11.0", logits_copies=50)
    run = rig.serve(rig.model()).ready()
    assert len(rig.launches) == 2 and run.profile["max-model-len"] == rig.context()
    assert "no memory left" in run.profile_path.read_text()


def test_the_attempts_log_has_the_shortfall_the_choice_and_two_runners_up(rig):
    run = rig.serve(rig.model(), "--max-model-len", "8192", "--kv-cache-memory-bytes", "12G").ready()
    (log,) = (path.read_text() for path in rig.folder.glob("store/logs-*/*attempt-1.log"))
    assert re.search(r"shortfall: [\d.]+ [GM]iB, to which a margin of 512 MiB is added", log)
    assert f"chosen: --kv-cache-memory-bytes {rig.flag('--kv-cache-memory-bytes')} (" in log
    assert log.count("runner-up: --") == 2 and "runner-up" not in run.said


def test_a_context_that_a_first_compile_shortened_gets_a_second_start(rig):
    rig.world(compile_gib=1.5)
    rig.gpus(StubGpu(24))
    run = rig.serve(rig.model()).ready()
    first, second = rig.launches
    assert first["argv"] == second["argv"] and rig.context() == run.profile["max-model-len"] == 40960
    assert "need not compile" in run.said and "keep its compile cache" in run.profile_path.read_text()


def test_a_saved_profile_compiles_nothing_again_and_its_file_boots_a_cold_machine(rig):
    rig.world(gib=21, compile_gib=1.5)
    first = rig.serve(rig.model()).ready()
    served = rig.context()
    first.stop()
    again = rig.serve(rig.model()).ready()
    assert "Compiling a graph" not in again.out and rig.context() == served > first.profile["max-model-len"]
    again.stop()
    rig.journal.unlink()  # The stand-in's compile cache is its journal.
    rig.until_healthy(rig.spawn(rig.vllm, "serve", "--config", first.profile_path))


def test_a_context_that_is_cut_comes_with_what_would_have_kept_it(rig):
    rig.gpus(StubGpu(24))
    flags = ["--max-model-len", "32768", "--gpu-memory-utilization", "0.75"]
    run = rig.serve(rig.model(), *flags).ready()
    assert rig.context() < 32768 and "with no --gpu-memory-utilization, it fits with all 32,768 tokens" in run.said
    run.stop()
    rig.serve(rig.model(), *flags, "--safe-allow", "more-memory").ready()
    assert rig.context() == 32768


def test_with_everything_locked_a_failed_start_is_only_explained(rig):
    rig.world(gib=20)
    run = rig.serve(rig.model(), "--safe-lock", "all")
    assert run.wait() == 4 and len(rig.launches) == 1
    assert "unlock all" in run.said and "--max-model-len auto" in run.said


def test_with_everything_locked_a_server_that_ran_out_of_memory_restarts_as_it_was(rig):
    rig.world(serving_factor=12)
    run = rig.serve(rig.model(), "--safe-lock", "all", "--safe-restarts", "1", "--safe-events", "events").ready()
    rig.complete(LONG_PROMPT)
    run.ready(2)
    rig.complete(LONG_PROMPT)
    assert run.wait() == 4 and len({tuple(launch["argv"]) for launch in rig.launches}) == 1
    events = [json.loads(line) for line in (rig.folder / "events").read_text().splitlines()]
    assert [event["suspect"] for event in events if event["event"] == "diagnosis"] == ["--max-num-batched-tokens"] * 2
