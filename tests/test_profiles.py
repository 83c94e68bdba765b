import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time

import jsonschema
import pytest
import yaml

from safeserve.profiles.store import Profile

from .rigs.harness import ROOT, SAFESERVE, free_port, wait_for
from .rigs.nvml import StubGpu

SCHEMA = json.loads((ROOT / "profiles/record.schema.json").read_text())


def first_run(rig, *words, **options):
    run = rig.serve(rig.model(), *words, **options).ready()
    run.stop()
    rig.journal.unlink()
    return run


def test_the_same_command_starts_from_its_profile_in_one_launch(rig):
    rig.world(gib=20)
    first = first_run(rig)
    saved = first.profile_path.read_text()
    rig.port = free_port()
    second = rig.serve(rig.model()).ready()
    assert len(rig.launches) == 1 and rig.context() == first.profile["max-model-len"]
    assert str(first.profile_path) in second.said and first.profile_path.read_text() == saved
    jsonschema.validate(json.loads(first.profile_path.with_suffix(".record.json").read_text()), SCHEMA)


def test_a_profile_that_changed_nothing_adds_nothing(rig):
    first_run(rig)
    rig.serve(rig.model()).ready()
    assert rig.launches[0]["argv"] == ["serve", str(rig.model()), *rig.address]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drift", "words"),
    [
        ("gpu", "the GPUs were Simulated GPU (20 GiB) and are now Bigger (48 GiB)"),
        ("release", "vLLM was 0.35.0 and is now 0.30.0"),
        ("model", "the model's config has changed"),
        ("flags", "--max-num-seqs was not given and is now 32"),
        ("policy", "--safe-min-len was 2048 and is now 4096"),
    ],
)
def test_drift_is_named_and_fitted_again(rig, drift, words):
    rig.world(gib=20)
    rig.gpus(StubGpu(20))
    first_run(rig)
    model = rig.model(num_hidden_layers=30) if drift == "model" else rig.model()
    rig.gpus(StubGpu(48, name="Bigger") if drift == "gpu" else StubGpu(20))
    rig.world(gib=20, version="0.30.0" if drift == "release" else "0.35.0")
    flags = {"flags": ["--max-num-seqs", "32"], "policy": ["--safe-min-len", "4096"]}.get(drift, [])
    said = rig.serve(model, *flags).ready().said
    assert words in said and "starting from the saved" not in said


@pytest.mark.slow
@pytest.mark.parametrize("nvml", [True, False])
@pytest.mark.parametrize("when", ["at startup", "while serving"])
def test_what_was_given_up_for_a_neighbour_is_taken_back(rig, when, nvml):
    words = [rig.model(), *(["--max-model-len", "8192"] if when == "while serving" else [])]
    if nvml:
        rig.gpus(StubGpu(24, 4 if when == "at startup" else 0))
    rig.world(**{"neighbour_gib": 4} if when == "at startup" else {"arrivals": {"serve": 0.95}, "serving_factor": 2})
    run = rig.serve(*words).ready()
    if when == "while serving":
        assert rig.complete([7] * 4000) == 500
        run.ready(2)
    run.stop()
    if nvml and when == "at startup":
        assert rig.serve(*words).ready().stop() == 0 and "starting from the saved" in rig.runs[-1].said
    if nvml:
        rig.gpus(StubGpu(24))
    rig.world()
    assert "other processes held" in rig.serve(*words).ready().said
    assert rig.context() == (8192 if words[1:] else 40960) and rig.flag("--max-num-batched-tokens") is None


def test_a_saved_profile_that_fails_re_enters_the_loop(rig):
    rig.world(gib=20)
    first = first_run(rig).profile["max-model-len"]
    rig.world(gib=19.5)
    assert rig.serve(rig.model()).ready().profile["max-model-len"] < first and len(rig.launches) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("words", "launches"), [([], 1), (["--safe-no-preflight"], 2)])
def test_a_saved_profile_that_a_neighbour_rules_out_is_changed_before_it_is_launched(rig, words, launches):
    rig.gpus(StubGpu(24))
    rig.world(version="0.30.0")
    first_run(rig, "--max-model-len", "8192")
    rig.gpus(StubGpu(24, 4))
    rig.world(version="0.30.0", neighbour_gib=4)
    assert "starting from the saved" in rig.serve(rig.model(), "--max-model-len", "8192", *words).ready().said
    assert len(rig.launches) == launches


@pytest.mark.slow
def test_fresh_ignores_the_saved_profile(rig):
    rig.world(gib=20)
    first_run(rig)
    rig.serve(rig.model(), "--safe-fresh").ready()
    assert len(rig.launches) == 2


@pytest.mark.slow
def test_a_named_profile_is_locked_beaten_by_flags_and_never_overwritten(rig):
    rig.world(gib=20)
    path = first_run(rig, "--max-num-seqs", "64", env={"VLLM_USE_FLASHINFER_SAMPLER": "0"}).profile_path
    before = path.read_text()
    assert rig.serve("--safe-profile", path, "--max-model-len", "4096").ready().stop() == 0
    assert "'max_model_len': 4096" in rig.runs[-1].out and "'max_num_seqs': 64" in rig.runs[-1].out
    assert rig.launches[0]["environ"]["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    rig.world(gib=18)
    assert rig.serve("--safe-profile", path).wait() == 4
    assert rig.flag("--max-model-len") is None and path.read_text() == before


def test_a_named_profile_combines_with_a_config_file(rig):
    rig.world(gib=20)
    first = first_run(rig)
    (rig.folder / "c.yaml").write_text("api-key: hush-hush\n")
    rig.serve("--safe-profile", first.profile_path, "--config", "c.yaml").ready()
    assert rig.context("hush-hush") == first.profile["max-model-len"] and "hush-hush" not in rig.launches[0]["argv"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [(".yaml", "model: [", "line 1"), (".record.json", "{", "cannot read"), (".record.json", '{"schema": 2}', "newer")],
)
def test_a_corrupt_or_newer_file_is_reported_and_left_alone(rig, suffix, content, words):
    damaged = first_run(rig).profile_path.with_suffix(suffix)
    damaged.write_text(content)
    run = rig.serve(rig.model()).ready()
    assert words in run.said and damaged.read_text() == content and run.profile["max-model-len"] == 40960


def test_an_unwritable_store_costs_one_warning(rig):
    rig.world(gib=20)
    run = rig.serve(rig.model(), "--safe-profile-dir", "/dev/null/store").ready()
    assert run.said.count("cannot write to") == 1 and rig.complete() == 200


def test_a_full_disk_keeps_the_old_profile(rig):
    path = first_run(rig).profile_path
    before = {file.name: file.read_bytes() for file in rig.store.iterdir() if file.is_file()}
    # A limit on file size fails each write as a full disk does. It must not apply to the stand-in or the test's logs.
    limited = rig.folder / "limited"
    limited.write_text(f'#!/bin/bash\nulimit -Sf hard\nexec {rig.vllm} "$@"\n')
    limited.chmod(0o755)
    words = [SAFESERVE, rig.model(), *rig.address, "--safe-fresh", "--safe-vllm", limited]
    run = rig.spawn("bash", "-c", '(ulimit -Sf 0; exec "$@") 2>&1 | cat >&2', "-", *words).ready()
    assert "cannot write to" in run.said and rig.complete() == 200
    assert {file.name: file.read_bytes() for file in rig.store.iterdir() if file.is_file()} == before and path.exists()


WRITER = """import sys
from pathlib import Path
from safeserve.profiles.record import digest
from safeserve.profiles.store import Profile, Store
profile, store = Profile.read(Path(sys.argv[1])), Store(sys.argv[2], print)
text = profile.text + "# " + sys.argv[3] * 20000 + "\\n"
while True:
    store.save(text, profile.record.model_copy(update={"profile_sha256": digest(text)}))
"""


@pytest.mark.slow
def test_two_writers_and_a_kill_leave_whole_files(rig):
    source, folder = first_run(rig).profile_path, rig.folder / "shared"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, source, folder, letter]) for letter in "ab"]
    try:
        wait_for(lambda: list(folder.glob("*.record.json")))
        letters = set()
        while len(letters) < 2:
            last = (folder / source.name).read_text().splitlines()[-1]
            assert len(last) == 20002 and writers[0].poll() is None
            letters.add(last[-1])
    finally:
        for writer in writers:
            writer.send_signal(signal.SIGKILL)
            writer.wait()
    # The second writer saves under a new name if the first was killed between its profile and its record.
    assert {Profile.read(path).config["max-model-len"] for path in folder.glob("*.yaml")} == {40960}


def test_logs_are_private_and_bounded(rig):
    rig.world(behaviour={"chatter": 50_000})
    rig.serve(rig.model()).until("chatter done").stop()
    (log,) = rig.store.glob("logs-*/*.log")
    assert stat.S_IMODE(log.stat().st_mode) == 0o600 and stat.S_IMODE(log.parent.stat().st_mode) == 0o700
    assert log.stat().st_size < 1.2 * 2**20 and "non-default args" in log.read_text()


def test_list_show_check_and_remove(rig):
    rig.gpus(StubGpu(24))
    path = first_run(rig).profile_path

    def profile(*words):
        run = rig.safeserve("profile", *words)
        return run.wait(), run.out

    assert path.stem in profile("list")[1] and "booted on Simulated GPU" in profile("show", rig.model())[1]
    assert profile("check", path)[0] == 0
    rig.gpus(StubGpu(24, 12))
    assert profile("check", path.stem) == (0, f"{path} is valid here, as far as it could be checked\n")
    assert "is in use now" in json.loads(profile("check", path, "--json")[1])["not_checked"][0]
    rig.gpus(StubGpu(48))
    assert "the GPUs were" in json.loads(profile("check", path, "--json")[1])["problems"][0]
    outside = shutil.copy(path, rig.folder)
    assert profile("remove", outside)[0] == 2 and os.path.exists(outside)
    assert profile("remove", path.stem)[0] == 0 and not list(rig.store.glob("*.yaml")) + list(rig.store.glob("*.json"))


def test_a_profile_of_format_1_opens_whole():
    path = ROOT / "tests/fixtures/format-1/pinned.yaml"
    profile = Profile.read(path)
    saved = json.loads(path.with_suffix(".record.json").read_text())
    assert profile.stressed and profile.config == yaml.safe_load(path.read_text())
    assert saved.items() <= profile.record.model_dump(by_alias=True).items()
    assert profile.needs.secrets == ("VLLM_API_KEY",)


def test_a_search_killed_in_its_second_attempt_resumes_there(rig):
    rig.world(gib=20, behaviour={"launches": {"2": {"stalls": True}}})
    run = rig.serve(rig.model())
    wait_for(lambda: len(rig.launches) == 2)
    run.process.kill()
    wait_for(lambda: not rig.survivors)
    resumed = rig.serve(rig.model()).ready()
    assert "resuming at attempt 2" in resumed.said and "attempt 2 is serving" in resumed.said
    assert [launch["argv"] for launch in rig.launches[2:]] == [rig.launches[1]["argv"]]


@pytest.mark.slow
def test_a_hopeless_search_fails_at_once_while_nothing_has_changed(rig):
    def launches(*words):
        before, run = len(rig.launches), rig.serve(rig.model(), *words)
        assert run.wait() == 4 and "the weights do not fit" in run.said
        return len(rig.launches) - before

    rig.world(gib=12)  # NVML promises more than there is, so only a launch can find out.
    assert launches("--safe-vllm", rig.vllm, "--hf-overrides", '{"hidden_size": 64}') == 1
    rig.gpus(StubGpu(12.2))
    small = ["--hf-overrides", '{"hidden_size": 64}']
    assert (launches(*small), launches(*small), launches(*small, "--safe-fresh")) == (1, 0, 1)
    assert "--safe-fresh" in rig.runs[-2].said and "less than 15 minutes ago" in rig.runs[-2].said
    (progress,) = [path for path in rig.store.glob("progress/*.json") if json.loads(path.read_text())["free_bytes"]]
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"saved_at": time.time() - 901}))
    assert launches(*small) == 1
    rig.gpus(StubGpu(12.2, 1))
    assert launches(*small) == 1
