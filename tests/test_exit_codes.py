import os
import signal

import pytest

from .rigs.standin.narration import traceback


def test_weights_that_cannot_fit_stop_after_one_launch(rig):
    rig.world(gib=12)
    run = rig.serve(rig.model())
    assert run.wait() == 4 and len(rig.launches) == 1 and not rig.survivors
    assert "3.27 GiB short" in run.said and "--tensor-parallel-size 2" in run.said
    assert "3.27 GiB short" in (rig.folder / "termination-log").read_text()


@pytest.mark.parametrize(
    ("error", "code", "expected", "fix"),
    [
        ("OSError: You are trying to access a gated repo.", 1, 1, "HF_TOKEN"),
        ("ValueError: Model architectures ['New'] are not supported for now.", 7, 7, "newer vLLM"),
        ("RuntimeError: Insufficient space in /dev/shm: 160 MiB required, 64 MiB free.", 1, 4, "--shm-size"),
        ("MemoryError", 1, 4, "more RAM"),
    ],
)
def test_what_no_gpu_setting_cures_is_never_retried_and_is_printed_last(rig, error, code, expected, fix):
    rig.world(behaviour={"fails_with": traceback("main", error), "exit_code": code})
    run = rig.serve(rig.model())
    assert run.wait() == expected and len(rig.launches) == 1
    assert error in run.err.splitlines()[-2] and fix in run.err.splitlines()[-1]


def test_a_flag_of_the_users_that_vllm_rejects_keeps_vllms_code(rig):
    rig.world(behaviour={"rejects": ["--nope"]})
    run = rig.serve(rig.model(), "--nope")
    assert run.wait() == 2 and "unrecognized arguments: --nope" in run.said and len(rig.launches) == 1


def test_locks_and_attempts_end_the_search(rig):
    rig.world(gib=20)
    locked = rig.serve(rig.model(), "--safe-lock", "max-model-len")
    assert locked.wait() == 4 and "unlock --max-model-len" in locked.said and rig.flag("--max-model-len") is None
    single = rig.serve(rig.model(), "--safe-attempts", "1")
    assert single.wait() == 4 and "--max-model-len auto" in single.said.splitlines()[-1]


def test_running_out_of_restarts_is_a_memory_failure_though_vllm_exits_zero(rig):
    rig.world(serving_factor=20)
    run = rig.serve(rig.model(), "--safe-restarts", "0").ready()
    rig.complete([7] * 4000)
    assert run.wait() == 4 and len(rig.launches) == 1


def test_a_killed_leader_gives_128_plus_the_signal(rig):
    run = rig.serve(rig.model()).ready()
    os.kill(rig.launches[0]["pids"][0], signal.SIGKILL)
    assert run.wait() == 137 and len(rig.launches) == 1


def test_a_stall_is_reported_as_a_stall(rig):
    rig.world(behaviour={"stalls": True})
    run = rig.serve(rig.model(), "--safe-stall-timeout", "1")
    assert run.wait() == 5 and "stalled" in run.said and "Loading model" in run.said and not rig.survivors


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("", 2, "name a model"),
        ("m --safe-nope", 2, "unknown option"),
        ("m --config missing.yaml", 2, "cannot read missing.yaml"),
        ("m --safe-profile missing.yaml", 2, "cannot read missing.yaml"),
        ("m --port eighty", 2, "--port 'eighty'"),
        ("tune m --output out.txt", 2, ".yaml"),
        ("plan m --vram lots", 2, "--vram"),
        ("profile show nothing", 2, "no profile"),
        ("m --safe-vllm /no/such/vllm", 127, "not an executable"),
    ],
)
def test_bad_usage_launches_nothing(rig, words, code, message):
    run = rig.safeserve(*words.split())
    assert run.wait() == code and message in run.said and not rig.launches


def test_likely_typos_get_a_hint(rig):
    said = rig.serve(rig.model(), "--max-modle-len", "9", env={"SAFESERVE_ATEMPTS": "1"}).ready().said
    assert "did you mean --max-model-len?" in said and "did you mean SAFESERVE_ATTEMPTS?" in said


def test_help_needs_no_vllm(rig):
    run = rig.call("some/model", "--help", env={"SAFESERVE_VLLM": "/no/such/vllm"})
    assert run.wait() == 0 and "--safe-min-len" in run.out
