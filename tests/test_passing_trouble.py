"""What was decided for passing trouble lapses, and a damaged store costs a warning."""

import json
import os
from datetime import datetime, timedelta, timezone

import pytest

from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.profiles.progress import ProgressFile
from safeserve.profiles.store import Profile, Store, stem_of
from safeserve.remedies.types import Attempt

from .rigs.harness import ROOT
from .rigs.nvml import StubGpu

OOM = "RuntimeError: CUDA error: out of memory"
SAVED = Profile.read(ROOT / "tests/fixtures/format-1/pinned.yaml")


def crash_and_stop(rig, run):
    rig.complete(crash=OOM)
    run.ready(2).stop()
    return run


def age(record_path, days):
    record = json.loads(record_path.read_text())
    then = (datetime.now(timezone.utc) - timedelta(days)).isoformat()
    record_path.write_text(json.dumps(record | {"created": then, "cut_while_serving": then}))


@pytest.mark.slow
def test_cuts_after_an_oom_while_serving_lapse_a_week_after_the_first(rig):
    words = [rig.model(), "--max-model-len", "4096"]
    record = crash_and_stop(rig, rig.serve(*words).ready()).profile_path.with_suffix(".record.json")
    age(record, 6)
    run = rig.serve(*words).ready()
    assert rig.launches[2]["argv"] != rig.launches[0]["argv"] and "--safe-fresh" in run.said
    crash_and_stop(rig, run)
    first_cut = datetime.fromisoformat(json.loads(record.read_text())["cut_while_serving"])
    assert (datetime.now(timezone.utc) - first_cut).days == 6
    age(record, 8)
    assert "over a week old" in rig.serve(*words).ready().said and rig.launches[-1]["argv"] == rig.launches[0]["argv"]


def test_such_cuts_do_not_outlast_a_run_from_a_named_profile(rig):
    (rig.folder / "p.yaml").write_text(f"model: {rig.model()}\nmax-model-len: 4096\n")
    assert "last until safeserve exits" in crash_and_stop(rig, rig.serve("--safe-profile", "p.yaml").ready()).said
    rig.serve("--safe-profile", "p.yaml").ready()
    assert rig.launches[2]["argv"] == rig.launches[0]["argv"]


@pytest.mark.parametrize(
    ("nvml", "neighbour"), [(True, {"arrivals": {"profile": 9}}), (False, {"neighbour_gib": 4})], ids=["refusal", "cut"]
)
def test_a_neighbour_that_has_gone_leaves_no_mark_on_the_next_start(rig, nvml, neighbour):
    words = [rig.model(), "--max-model-len", "4096"]
    if nvml:
        rig.gpus(StubGpu(24))
    rig.world(version="0.30.0", **neighbour)
    assert rig.serve(*words, *([] if nvml else ["--safe-attempts", "1"])).wait() == 4
    rig.world(version="0.30.0")
    assert "attempt 1 is serving" in rig.serve(*words).ready().said
    assert rig.launches[-1]["argv"] == rig.launches[0]["argv"]


@pytest.fixture
def store(tmp_path):
    warnings = []
    store = Store(str(tmp_path), warnings.append)
    store.warnings = warnings
    return store


@pytest.mark.parametrize("suffix", [".yaml", ".record.json"])
@pytest.mark.parametrize("damage", ["cut short", "a fifo", "a folder"])
def test_a_damaged_profile_gets_one_warning_and_is_kept(store, suffix, damage):
    path = store.save(SAVED.text, SAVED.record).with_suffix(suffix)
    data = path.read_bytes()
    path.unlink()
    {"cut short": lambda: path.write_bytes(data[:-3]), "a fifo": lambda: os.mkfifo(path), "a folder": path.mkdir}[
        damage
    ]()
    assert store.made_for(SAVED.record.fingerprint) == store.made_for(SAVED.record.fingerprint) == []
    assert len(store.warnings) == 1 and store.save(SAVED.text, SAVED.record).with_suffix(suffix) != path


@pytest.mark.parametrize(
    ("settings", "has_digest"),
    [({"max_model_len": 12}, True), ({"utilization": float("nan")}, False), ({"max_num_seqs": -3}, False)],
)
def test_damaged_progress_gets_one_warning(store, settings, has_digest):
    progress = ProgressFile(store, SAVED.record.fingerprint)
    progress.save(
        None,
        [Attempt(VllmSettings(), Diagnosis(Stage.KV_NONE, {"a_bytes": 1}))],
        VllmSettings(max_model_len=1234),
        None,
    )
    assert progress.load(None).next_settings.max_model_len == 1234
    (path,) = store.folder.glob("progress/*")
    saved = json.loads(path.read_text())
    saved["next_knobs"] |= settings
    path.write_text(json.dumps(saved | ({} if has_digest else {"sha256": None})))
    assert progress.load(None) is progress.load(None) is None and len(store.warnings) == 1


def test_a_start_reads_few_profiles_of_many_and_prunes_only_progress(store):
    fingerprint = SAVED.record.fingerprint
    for number in range(20):
        other = fingerprint.model_copy(update={"flags": {"--seed": str(number)}})
        os.utime(store.save(SAVED.text, SAVED.record.model_copy(update={"fingerprint": other})), (0, 0))
        ProgressFile(store, other).save(None, [], None, "")
        os.utime(store.folder / "progress" / f"{stem_of(other)}.json", (0, 0))
    path = store.save(SAVED.text, SAVED.record)
    assert [profile.path for profile in store.made_for(fingerprint)] == [path]
    assert len(store.recent(fingerprint.model)) == 8 and len(store.paths()) == 21
    assert len(list(store.folder.glob("progress/*"))) == 1
