"""Options keep their word across profiles, restarts and other servers. Every size is simulated."""

import json

import pytest

from .rigs.harness import wait_for
from .rigs.nvml import StubGpu

pytestmark = pytest.mark.slow
WORKLOAD = ["--safe-concurrency", "32", "--safe-typical-len", "4500"]


def on_a_card(rig, gib):
    rig.gpus(StubGpu(gib))
    rig.world(gib=gib)


def tune(rig, output, *words):
    return rig.safeserve("tune", *words, "--output", output)


def test_two_jobs_that_start_together_take_turns_with_the_whole_card(rig):
    rig.world(**rig.share_card(24), behaviour={"load_seconds": 1})
    words = ["run", rig.model(), "--max-model-len", "8K", "--safe-wait-for-gpu", "600", "--", "sleep", "1"]
    first = rig.safeserve(*words)
    wait_for(lambda: rig.launches)
    second = rig.safeserve(*words)
    assert (first.wait(), second.wait(), len(rig.launches)) == (0, 0, 2)
    assert "the GPU has room after" in second.said and "->" not in second.said


def test_a_port_is_waited_for_even_where_memory_is_no_obstacle(rig):
    last = rig.serve(rig.model()).ready()
    run = rig.serve(rig.model(), "--safe-wait-for-gpu", "600").until(f"hold 127.0.0.1:{rig.port}")
    assert last.stop() == 0 and run.ready() and rig.complete() == 200


@pytest.mark.parametrize("verify", [[], ["--safe-verify", "stress"]], ids=["degraded", "stressed again"])
def test_a_pin_that_a_limit_has_cut_is_not_what_was_tested(rig, verify):
    on_a_card(rig, 80)
    assert tune(rig, "q.yaml", rig.model()).wait() == 0
    run = rig.serve("--safe-profile", "q.yaml", "--safe-memory", "40GiB", *verify).ready()
    assert ("stress 1/" in run.said, "were not tested under load" in run.said) == (bool(verify), not verify)


def test_a_limit_in_other_words_finds_its_profile(rig):
    on_a_card(rig, 80)
    assert rig.serve(rig.model(), "--safe-memory", "40GiB").ready().stop() == 0
    assert "starting from the saved profile" in rig.serve(rig.model(), "--safe-memory", "40960MiB").ready().said


def test_tuning_a_profile_again_keeps_its_workload_unless_another_is_typed(rig):
    on_a_card(rig, 44)
    assert tune(rig, "old.yaml", rig.model(), "--max-model-len", "8192", *WORKLOAD).wait() == 0
    on_a_card(rig, 32)
    again = tune(rig, "new.yaml", "--safe-profile", "old.yaml")
    assert again.wait() != 0 and "--safe-concurrency 32" in again.said and not (rig.folder / "new.yaml").exists()
    assert tune(rig, "new.yaml", "--safe-profile", "old.yaml", "--safe-concurrency", "16").wait() == 0
    assert json.loads((rig.folder / "new.record.json").read_text())["served"]["kv_cache_tokens"] >= 16 * 4500


def test_with_everything_locked_the_way_out_is_a_change_and_not_the_failed_command(rig):
    on_a_card(rig, 40)
    words = ["--max-model-len", "8192", "--safe-lock", "all", "--safe-restarts", "0", "--safe-events", "events"]
    run = rig.serve(rig.model(), *words).ready()
    rig.complete(crash="RuntimeError: CUDA error: out of memory")
    assert run.wait() == 4 and "next thing to try" not in run.said
    ways_out = json.loads((rig.folder / "events").read_text().splitlines()[-1])["ways_out"]
    assert any(way["flags"] or "--safe-lock" in way["text"] for way in ways_out)


def test_a_server_that_outgrows_its_limit_is_reported_and_keeps_serving(rig):
    rig.world(**rig.share_card(80), context_gib=6)
    run = rig.serve(rig.model(), "--max-model-len", "8192", "--safe-memory", "30GiB").ready()
    assert run.until("more than --safe-memory 30GiB") and rig.complete() == 200 and len(rig.launches) == 1
