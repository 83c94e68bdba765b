"""What released versions saved opens whole, and starts as it did then."""

import json
import re
import shutil
import socket
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

from safeserve.profiles.record import digest

from .rigs.harness import ROOT
from .rigs.nvml import StubGpu

WORDS = ["org/model", "--max-model-len", "8192"]


def restore(rig, name):
    """As if it had just been written, on this host."""
    shutil.copytree(ROOT / "tests/fixtures/format-1" / name, rig.store, copy_function=shutil.copyfile)
    today = datetime.now(timezone.utc).isoformat()
    for path in rig.store.rglob("*.json"):
        saved = json.loads(path.read_text())
        renewed = {"saved_at": time.time(), "boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip()}
        renewed |= {"created": today, "cut_while_serving": today} if saved.get("cut_while_serving") else {}
        path.unlink()
        hosts = (digest(host)[-12:] for host in ("gpu-node", socket.gethostname()))
        path = path.with_name(path.name.replace(*hosts))
        path.write_text(json.dumps(saved | {key: value for key, value in renewed.items() if key in saved}))
    rig.world(gib=20, behaviour={"model_folder": str(rig.model())})


def on_its_card(rig, name):
    restore(rig, name)
    rig.gpus(StubGpu(24))
    rig.world(behaviour={"model_folder": str(rig.model())})


def assert_opened_whole(rig, run):
    status = rig.call("status", "--json")
    assert (
        not re.search("ignoring (a saved file|/)", run.said + status.err)
        and "damaged" not in status.err
        and rig.complete() == 200
    )
    return [event["event"] for event in status.json()["history"] if event["host"] == "gpu-node"]


@pytest.mark.parametrize(("store", "said"), [("searching", "resuming at attempt 2"), ("served", "the saved profile")])
def test_a_store_of_the_first_release_starts_where_it_left_off(rig, store, said):
    restore(rig, store)
    run = rig.serve("org/model", "--safe-no-preflight").ready()
    assert said in run.said and "warning" not in run.said and rig.complete() == 200
    assert rig.flag("--max-model-len", 0) == ("auto" if store == "searching" else "15872")


def test_an_incidents_cuts_measurement_and_history(rig):
    on_its_card(rig, "incident")
    assert rig.call("plan", *WORDS, "--json").json()["measured"]
    run = rig.serve(*WORDS).ready()
    assert (rig.flag("--max-num-seqs"), len(rig.launches)) == ("96", 1) and "tried again after" in run.said
    events = [event for event in assert_opened_whole(rig, run) if event != "warning"]
    assert events == ["started", "attempt", "ready", "diagnosis", "remedy", "attempt", "ready", "stopped"]


def test_a_cut_that_states_no_condition_still_goes_before_the_pinned_profile(rig):
    on_its_card(rig, "pinned-then-cut")
    run = rig.serve(*WORDS).ready()
    assert rig.launches[0]["environ"]["MAX_JOBS"] == "1" and rig.flag("--kv-cache-memory-bytes") == "6529482752"
    assert "tuned" in assert_opened_whole(rig, run) and "no longer the pinned settings" in run.said


def test_a_killed_containers_progress_and_note(rig):
    on_its_card(rig, "killed")
    run = rig.serve(*WORDS, "--safetensors-load-strategy", "eager").ready()
    assert "resuming at attempt 2" in run.said and "15.00 GiB of the container's 16.00 GiB" in run.said
    assert rig.flag("--safetensors-load-strategy", 0) == "lazy" and assert_opened_whole(rig, run)[-1] == "vanished"


@pytest.mark.parametrize(
    ("words", "flag", "value"),
    [
        (["org/model", "--max-model-len", "4096", "--safe-memory", "20GiB"], "--kv-cache-memory-bytes", "3363831808"),
        (WORDS, "--gpu-memory-utilization", "0.87"),
        ([*WORDS, "--max-num-batched-tokens", "131072"], "--max-num-batched-tokens", "16384"),
    ],
    ids=["pinned", "cut while serving", "killed search"],
)
def test_each_run_in_one_store_starts_as_it_left_off(rig, words, flag, value):
    on_its_card(rig, "four-runs")
    assert len(rig.call("profile", "list", "--json").json()["profiles"]) == 3
    assert rig.call("plan", "org/model", "--max-model-len", "2048", "--json").json()["measured"]
    run = rig.serve(*words).ready()
    assert (rig.flag(flag), len(rig.launches)) == (value, 1)
    events = assert_opened_whole(rig, run)
    assert [events.count(name) for name in ("started", "tuned", "remedy", "finished")] == [4, 1, 3, 2]
