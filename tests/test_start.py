"""Where a start begins when profiles, limits and what earlier runs have saved meet. Every size is simulated."""

import json
import os
import re
import signal

import pytest
import yaml

from .rigs.harness import wait_for
from .rigs.machines import GIB, SPARK_GIB, Host
from .rigs.nvml import StubGpu

pytestmark = pytest.mark.slow
SHORT = ["--max-model-len", "8192"]
OOM = "torch.OutOfMemoryError: CUDA out of memory."
UNMET = "cannot be applied"
SOURCES = ["the store", "a name", "an export"]


def tuned(host, *words):
    run = host.safeserve("tune", *words, "--output", "pinned.yaml")
    assert run.wait() == 0, run.said
    return run


def words_from(rig, source, typed):
    """The arguments that start the tuned profile in that way."""
    compose = rig.call("profile", "export", "pinned.yaml", "--format", "compose", "--supervised").out
    exported = yaml.safe_load(compose)["services"]["vllm"]["command"]
    return {"the store": typed, "a name": ["--safe-profile", "pinned.yaml"], "an export": exported}[source]


@pytest.mark.parametrize("version", ["0.35.0", "0.30.0"])
@pytest.mark.parametrize("limit", ["25GiB", "needed"])
def test_safe_memory_bounds_a_pinned_cache(rig, version, limit):
    host = Host(rig, 80, version)
    tuned(host, rig.model(), *SHORT)
    run = host.safeserve("--safe-profile", "pinned.yaml", "--safe-memory", limit).ready()
    assert 17 < host.taken_gib <= 25 and UNMET not in run.said and rig.context() == 8192
    assert re.search(rf"--kv-cache-memory-bytes \d+ -> {rig.flag('--kv-cache-memory-bytes')}", run.said)


def test_a_pinned_context_that_the_limit_cannot_hold_is_refused(rig):
    host = Host(rig, 80)
    tuned(host, rig.model())
    launches = len(rig.launches)
    run = host.safeserve("--safe-profile", "pinned.yaml", "--safe-memory", "20GiB", "--safe-allow", "more-memory")
    assert run.wait() == 3 and "--safe-memory=28GiB" in run.said and len(rig.launches) == launches


@pytest.mark.parametrize("named", [True, False])
def test_a_profile_that_was_tuned_under_the_limit_stays_as_it_is(rig, named):
    host, words = Host(rig, 80), [rig.model(), *SHORT]
    pinned = tuned(host, *words, "--safe-memory", "25GiB").profile["kv-cache-memory-bytes"]
    run = host.safeserve(*["--safe-profile", "pinned.yaml"] if named else words, "--safe-memory", "25GiB").ready()
    assert rig.flag("--kv-cache-memory-bytes") == (None if named else str(pinned))
    assert "warning" not in run.said and host.taken_gib <= 25


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--safe-lock gpu-memory-utilization", "--gpu-memory-utilization is locked"),
        ("--safe-lock all --kv-cache-memory-bytes 40G", "--kv-cache-memory-bytes is locked"),
        ("--num-gpu-blocks-override 9000", "--num-gpu-blocks-override fixes"),
    ],
)
def test_a_limit_that_cannot_be_applied_is_not_announced_as_applied(rig, flags, why):
    run = Host(rig, 80).safeserve(rig.model(), *SHORT, "--safe-memory", "30%", *flags.split()).ready()
    assert run.said.count("--safe-memory 30%") == 1 and f"{UNMET}, so vLLM may take more: {why}" in run.said


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("reserve", "gib"), [([], 0.12 * SPARK_GIB), (["--safe-host-reserve", "40GiB"], 40)])
def test_the_hosts_reserve_bounds_a_pinned_cache_once_the_host_is_busier(rig, source, reserve, gib):
    host = Host(rig, is_unified=True)
    tuned(host, rig.model(), *reserve)
    words = words_from(rig, source, [rig.model()]) + ([] if source == "an export" else reserve)
    unchanged = host.safeserve(*words).ready()
    assert "no longer the pinned" not in unchanged.said and unchanged.stop() == 0
    host.change(host_used_gib=10)
    run = host.safeserve(*words).ready()
    assert "no longer the pinned" in run.said and SPARK_GIB - 10 - host.taken_gib >= gib


def test_a_cache_that_grows_to_what_is_needed_stops_at_the_hosts_reserve(rig):
    host, limits = Host(rig, is_unified=True), ["--safe-memory", "needed", "--safe-host-reserve", "80GiB"]
    host.safeserve(rig.model("qwen3-4b"), "--max-model-len", "262144", *limits).ready()
    assert SPARK_GIB - host.taken_gib >= 80 and rig.context() > 131072


def test_a_limit_that_is_added_to_an_export_holds(rig):
    host = Host(rig, 80)
    tuned(host, rig.model(), *SHORT)
    host.safeserve(*words_from(rig, "an export", []), "--safe-memory", "needed").ready()
    assert host.taken_gib < 20


def test_a_size_is_not_turned_into_one_share_of_cards_that_differ(rig):
    rig.gpus(StubGpu(24), StubGpu(48))
    rig.world(count=2)
    rig.serve(
        rig.model(), *SHORT, "-tp", "2", "--safe-memory", "14GiB", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    ).ready()
    assert GIB < int(rig.flag("--kv-cache-memory-bytes")) < 6 * GIB


def test_a_limit_that_shortens_the_context_names_the_one_that_would_keep_it(rig):
    host = Host(rig, 80)
    short = host.safeserve(rig.model(), "--safe-memory", "20GiB").ready()
    enough = re.search(r"with --safe-memory (\d+)GiB, it fits with all 40,960 tokens", short.said)[1]
    assert rig.context() < 40960 and short.stop() == 0 and int(enough) <= 28
    assert host.safeserve(rig.model(), "--safe-memory", f"{enough}GiB").ready() and rig.context() == 40960


def test_plan_export_and_check_say_when_a_limit_has_no_effect(rig):
    limit = ["--safe-memory", "20GiB"]
    plan = rig.call("plan", rig.model(), "--gpu", "L40S", *limit, "--safe-lock", "all", "--json").json()
    assert [check["level"] for check in plan["checks"] if UNMET in check["message"]] == ["warning"]
    (rig.folder / "p.yaml").write_text(f"model: {rig.model()}")
    for action in ("export", "check"):
        assert "--safe-memory is ignored here" in rig.call("profile", action, "p.yaml", *limit).err
        assert "ignored" not in rig.call("profile", action, "p.yaml").err


def test_a_pinned_cache_is_no_reason_to_offer_a_card_that_cannot_hold_the_weights(rig):
    cards = ["--gpu", "RTX 2060", "--gpu", "L40S"]
    plan = rig.call("plan", rig.model(), *SHORT, *cards, "--dtype", "half", "--safe-memory", "needed", "--json").json()
    assert [option["gpu"] for option in plan["options"] if option["count"] == 1] == ["L40S"]


def test_a_reserve_that_a_typed_utilization_overrules_is_warned_of(rig):
    words = ["--gpu-memory-utilization", "0.9", "--safe-host-reserve", "30GiB"]
    assert f"--safe-host-reserve {UNMET}" in Host(rig, is_unified=True).safeserve(rig.model(), *words).ready().said


def test_a_cut_for_a_busy_host_lapses_with_it(rig):
    host = Host(rig, is_unified=True)
    for used_gib, said, is_whole in (
        (84, "tried again once", False),
        (83, "the saved profile", False),
        (5, "now", True),
    ):
        host.change(host_used_gib=used_gib)
        run = host.safeserve(rig.model()).ready()
        assert said in run.said and (rig.context() == 40960) == is_whole and run.stop() == 0


def test_a_cut_for_a_containers_limit_lapses_with_it(rig):
    host = Host(rig)
    host.world(behaviour={"launches": {"1": {"compilers_that_fit": 1}}})
    for limit_gib, jobs in ((16, "1"), (16, "1"), (64, None)):
        host.change(limit_gib=limit_gib)
        run = host.safeserve(rig.model(), *SHORT).ready()
        assert rig.launches[-1]["environ"].get("MAX_JOBS") == jobs and run.stop() == 0
        assert ("--safe-fresh" if jobs else "was made for 16.00 GiB of host RAM") in run.said


@pytest.mark.parametrize("trouble", ["an OOM while serving", "a host OOM while serving", "a failed start"])
@pytest.mark.parametrize("source", SOURCES)
def test_no_cut_displaces_a_pinned_profile(rig, trouble, source):
    host, typed = Host(rig, 40), [rig.model("vision-7b"), *SHORT]
    tuned(host, *typed)
    words = words_from(rig, source, typed)
    first = len(rig.launches)
    if trouble == "a failed start":
        host.world(behaviour={"launches": {str(first + 1): {"compilers_that_fit": 1}}})
    run = host.safeserve(*words).ready()
    if trouble == "an OOM while serving":
        rig.complete(crash=OOM)
    elif trouble == "a host OOM while serving":
        host.change(oom_kills=1)
        os.kill(rig.launches[-1]["pids"][0], signal.SIGKILL)
    assert "no longer the pinned" in run.until("last until safeserve exits").said and run.stop() == 0
    again = host.safeserve(*words).ready()
    assert "no longer the pinned" not in again.said
    assert [rig.launches[at]["argv"] for at in (first, -1)] == [rig.launches[first]["argv"]] * 2
    assert "MAX_JOBS" not in rig.launches[-1]["environ"]


def test_a_host_oom_while_serving_is_one_incident(rig):
    host = Host(rig, 40)
    run = host.safeserve(rig.model("vision-7b"), *SHORT).ready()
    host.change(oom_kills=1)
    os.kill(rig.launches[-1]["pids"][0], signal.SIGKILL)
    assert "tried again after" in run.ready(2).said


@pytest.mark.parametrize("flags", [["--max-model-len", "40960"], []])
def test_no_measurement_changes_a_command_that_would_work(rig, flags):
    host, model = Host(rig, version="0.30.0"), rig.model()
    host.world(non_torch_gib=1.9)
    host.safeserve(model, "--max-model-len", "4096").ready().stop()
    assert list(rig.store.glob("measurements/*"))
    host.world()
    host.safeserve(model, *flags).ready()
    assert rig.context() == 40960 and rig.launches[1:] == rig.launches[-1:]
    assert {word for word in rig.launches[1]["argv"] if word.startswith("--")} <= {
        "--max-model-len",
        "--host",
        "--port",
    }


def test_a_start_during_which_a_neighbour_came_is_not_measured(rig):
    host, gate = Host(rig), rig.folder / "gate"
    os.mkfifo(gate)
    host.world(behaviour={"reads": "--chat-template"})
    run = host.safeserve(rig.model("qwen3-0.6b"), "--gpu-memory-utilization", "0.5", "--chat-template", gate)
    wait_for(lambda: rig.launches)
    assert host.card.hold(2 * GIB, 24 * GIB)
    gate.write_text("go")
    assert run.ready() and not list(rig.store.glob("measurements/*"))


@pytest.mark.parametrize("typed", [[], ["--kv-cache-memory-bytes", "3G"]])
def test_tuning_a_profile_on_a_larger_card_chooses_its_cache_anew(rig, typed):
    rig.gpus(StubGpu(24))
    assert rig.serve("tune", rig.model(), *SHORT, "--seed", "7", *typed, "--output", "old.yaml").wait() == 0
    rig.gpus(StubGpu(80))
    rig.world(gib=80)
    run = rig.safeserve("tune", "--safe-profile", "old.yaml", "--output", "new.yaml")
    assert run.wait() == 0 and (run.profile["max-model-len"], run.profile["seed"]) == (8192, 7)
    cache = run.profile["kv-cache-memory-bytes"]
    assert (cache == "3G" if typed else cache > 40 * GIB) and ("keeps the size" in run.said) == bool(typed)
    assert ("really existed" in run.profile_path.read_text()) == (not typed)
    assert json.loads((rig.folder / "new.record.json").read_text())["verified"] == "stressed"


@pytest.mark.slow
@pytest.mark.parametrize(("version", "has_cure"), [("0.36.0", True), ("0.30.0", False)])
def test_a_long_build_of_kernels_is_named_with_its_cure_which_is_never_run(rig, version, has_cure):
    line = b"2027-01-01 10:00:00,000 - INFO - core.py:1 - flashinfer.jit: Building JIT module sampling\n"
    rig.world(version=version, behaviour={"raw": [[1, line.hex()]], "busy_seconds": 3})
    run = rig.hurried(rig.model(), "--max-model-len", "8K").until("building FlashInfer's kernels")
    assert ("`vllm download-kernels`" in run.ready().said) is has_cure and "stand-in ran" not in run.out
