"""`safeserve run`, with real processes. vLLM is the stand-in."""

import fcntl
import os
import re
import signal
import sys
import termios
import time

import pytest
import yaml

from safeserve.process.signals import SAME_SIGNAL_SECONDS

from .rigs.harness import free_port, http, is_running, wait_for
from .rigs.terminal import Terminal

pytestmark = pytest.mark.slow

PRELUDE = """import json, os, signal, subprocess, sys, time, urllib.error, urllib.request
def ask(prompt="Hi", **body):
    body = json.dumps({"model": os.environ["SAFESERVE_MODEL"], "prompt": prompt, "max_tokens": 1, **body}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/completions", body, headers)
    try:
        return urllib.request.urlopen(request).status
    except OSError as error:
        return getattr(error, "code", 0)
LONG = [7] * 8000
"""
# It has a child that is hard to find, and says when it is ready to be stopped.
LINGERS = """child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getpid(), child.pid, "waiting", flush=True)
time.sleep(600)
"""


def run(rig, code, *flags, model=None, **options):
    return rig.safeserve("run", model or rig.model(), *flags, "--", sys.executable, "-c", PRELUDE + code, **options)


def pids_of(job):
    return [int(word) for word in job.until("waiting").out.split()[:2]]


def test_the_job_gets_a_recovered_server_owns_the_streams_and_gives_the_exit_code(rig):
    rig.world(gib=20)
    (rig.folder / "in").write_text("from a pipe")
    with (rig.folder / "in").open() as stdin:
        job = run(rig, "print(ask(), input(), os.environ['OPENAI_BASE_URL']); sys.exit(7)", stdin=stdin)
        assert job.wait() == 7 and len(rig.launches) == 2 and not rig.survivors
    assert job.out == f"200 from a pipe http://127.0.0.1:{rig.flag('--port')}/v1\n"
    assert rig.flag("--host") == "127.0.0.1" and rig.flag("--port", 0) == rig.flag("--port") != "8000"
    assert "Loading model" not in job.err and job.said.endswith("the job ended with exit code 7")
    assert not {"port", "host"} & job.profile.keys()
    rig.serve(rig.model()).ready()
    assert len(rig.launches) == 3


def test_the_jobs_words_are_its_own_and_no_shell_reads_them(rig):
    words = ["--help", "--safe-lock", "$(touch x); *", "--", "--port", ""]
    job = rig.safeserve("run", rig.model(), "--", sys.executable, "-c", "import sys; print(sys.argv[1:])", *words)
    assert job.wait() == 0 and job.out == f"{words}\n" and not (rig.folder / "x").exists()


def test_a_typed_port_a_key_and_a_served_name_reach_the_job_past_a_proxy(rig):
    flags = ["--port", rig.port, "--api-key", "sk-very-secret", "--served-model-name", "judge"]
    code = "print(ask(), os.environ['SAFESERVE_MODEL'], os.environ['OPENAI_BASE_URL'])"
    job = run(rig, code, *flags, env={"http_proxy": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""})
    assert job.wait() == 0 and job.out == f"200 judge http://127.0.0.1:{rig.port}/v1\n" and "sk-very" not in job.err


def test_two_jobs_run_at_once_from_one_production_profile(rig):
    (path := rig.folder / "own.yaml").write_text(yaml.safe_dump({"host": "0.0.0.0", "port": rig.port}))
    code = "open(str(os.getpid()) + '.up', 'w')\nimport glob\n"
    code += "while len(glob.glob('*.up')) < 2: time.sleep(0.05)\nprint(ask(), os.environ['OPENAI_BASE_URL'])"
    jobs = [run(rig, code, "--safe-profile", path) for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0] and len({job.out for job in jobs}) == 2
    assert all(job.out.startswith("200 http://127.0.0.1:") for job in jobs) and rig.flag("--host") == "127.0.0.1"


def test_an_oom_during_the_job_restarts_the_server_on_its_port_and_the_last_line_says_so(rig):
    rig.world(serving_factor=12)
    job = run(rig, "print(ask(LONG))\nwhile ask(LONG) != 200: time.sleep(0.1)")
    assert job.wait() == 0 and job.out == "500\n" and rig.flag("--port", 0) == rig.flag("--port", 1)
    assert "requests may have failed" in job.said.splitlines()[-1] and not rig.survivors


def test_a_job_that_gives_up_at_the_oom_keeps_its_exit_code_and_the_next_one_has_the_remedy(rig):
    rig.world(serving_factor=12)
    first = run(rig, "sys.exit(9 if ask(LONG) != 200 else 0)")
    assert first.wait() == 9 and "ran out of memory while serving" in first.said and not rig.survivors
    assert "requests may have failed" in first.said.splitlines()[-1]
    assert run(rig, "sys.exit(9 if ask(LONG) != 200 else 0)").wait() == 0


def test_if_the_server_cannot_come_back_the_job_is_stopped_and_the_exit_code_is_ours(rig):
    rig.world(serving_factor=12)
    job = run(rig, "ask(LONG)\n" + LINGERS, "--safe-restarts", "0")
    pids = pids_of(job)
    assert job.wait() == 4 and not any(map(is_running, pids)) and "the job was stopped" in job.said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_signal_leaves_the_job_or_vllm_behind(rig, number):
    rig.world(behaviour={"workers": ["plain", "stubborn", "own_session"]})
    job = run(rig, LINGERS, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    pids = pids_of(job)
    assert job.stop(number) == (-number if number == signal.SIGKILL else 128 + number)
    wait_for(lambda: not (any(map(is_running, pids)) or rig.survivors), 5 if number == signal.SIGKILL else 0)


def test_a_job_that_clears_its_variables_does_not_outlive_a_kill(rig):
    job = rig.safeserve("run", rig.model(), "--", "env", "-i", sys.executable, "-c", PRELUDE + LINGERS)
    pids = pids_of(job)
    job.stop(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, pids)), 5)


def test_a_job_that_is_told_to_stop_still_has_its_server_and_hears_slurms_warning(rig):
    code = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(ask() - 195))\n"
    job = run(rig, code + "signal.signal(signal.SIGUSR1, lambda *_: print('warned', flush=True))\n" + LINGERS)
    job.until("waiting").process.send_signal(signal.SIGUSR1)
    assert job.until("warned").stop() == 5 and len(rig.launches) == 1


def test_a_stop_before_the_job_has_begun_is_no_success(rig):
    rig.world(behaviour={"stalls": True})
    job = run(rig, "print('ran')")
    wait_for(lambda: rig.launches)
    assert job.stop() == 143 and not job.out and not rig.survivors


def test_a_stop_during_a_restart_ends_the_job_too(rig):
    rig.world(serving_factor=12, behaviour={"launches": {"2": {"stalls": True}}})
    job = run(rig, "ask(LONG)\n" + LINGERS)
    pids = pids_of(job)
    wait_for(lambda: len(rig.launches) == 2)
    assert job.stop() == 143 and not any(map(is_running, pids)) and not rig.survivors


def test_on_a_terminal_the_job_reads_the_keyboard_hears_ctrl_c_once_and_a_second_one_kills_it(rig):
    def take_the_terminal():
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    terminal = Terminal(200)
    code = "signal.signal(signal.SIGINT, lambda *_: print('interrupted', flush=True))\nprint('ask me', flush=True)\n"
    code += "print('got', input(), flush=True)\nwhile True: time.sleep(1)"
    job = run(rig, code, stdin=terminal.device, preexec_fn=take_the_terminal, **terminal.streams)
    terminal.until("ask me").type("typed\n").until("got typed").type("\x03").until("stopping the job")
    assert (
        http(int(rig.flag("--port")), "/health")[0] == 200
        and terminal.until("interrupted").raw.count(b"interrupted") == 1
    )
    time.sleep(2 * SAME_SIGNAL_SECONDS)
    terminal.type("\x03")
    wait_for(lambda: terminal.read() or job.process.poll() is not None, 8)
    assert job.wait() == 128 + signal.SIGKILL and not rig.survivors
    terminal.close()


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["python", "job.py"], "put -- and then"),
        (["--"], "put -- and then"),
        (["--", "no-such-program"], "'no-such-program', was not found on PATH"),
        (["--", "python job.py --key hunter2"], "without a shell"),
        (["--", "./bin"], "cannot be run as it is"),
        (["--uds", "s.sock", "--", "true"], "needs HTTP on a port"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_any_launch(rig, words, reason):
    job = rig.safeserve("run", rig.model(), *words)
    assert job.wait() == 2 and reason in job.err and "hunter2" not in job.err and not rig.launches


def test_a_model_folder_named_run_is_still_served(rig):
    rig.model(name="run").rename(rig.folder / "run")
    assert rig.serve("run").ready() and rig.complete() == 200


def test_status_shows_a_jobs_server_where_it_listens(rig):
    job = run(rig, LINGERS).until("waiting")
    (server,) = rig.call("status", "--json").json()["servers"]
    assert (server["job"], server["address"]) == ("run", f"127.0.0.1:{rig.flag('--port')}")
    assert ": serving" in rig.call("status").out and job.stop() == 143


def test_the_history_gives_a_jobs_exit_code_and_keeps_the_jobs_of_a_model_together(rig):
    model = rig.model()
    assert [run(rig, f"sys.exit({code})", model=model).process.wait() for code in (0, 7)] == [0, 7]
    history = rig.call("status").out
    assert history.count("for jobs") == 1 and history.count("finished") == 2 and "exit code 7" in history


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_no_spelling_of_a_proxy_gets_the_jobs_key(rig, variable):
    rig.environ = {name: value for name, value in rig.environ.items() if "proxy" not in name.lower()}
    code = "import openai; print(ask(), len(openai.OpenAI(max_retries=0).models.list().data))"
    job = run(rig, code, env={variable: f"http://127.0.0.1:{free_port()}"})
    assert job.wait() == 0 and job.out == "200 1\n"


def test_a_profiles_certificate_is_not_for_loopback_so_the_job_speaks_plain_http(rig):
    (path := rig.folder / "own.yaml").write_text("ssl-keyfile: /etc/key.pem\nssl-certfile: /etc/cert.pem\n")
    job = run(rig, "print(ask(), os.environ['OPENAI_BASE_URL'])", "--safe-profile", path)
    assert job.wait() == 0 and job.out.startswith("200 http://127.0.0.1:") and not rig.flag("--ssl-keyfile")


@pytest.mark.parametrize("events", [[], ["--safe-events", "/dev/stderr"]], ids=["text", "events too"])
def test_our_quotation_of_a_cured_failure_is_not_diagnosed_as_the_next_attempts(rig, events):
    rig.world(gib=40, behaviour={"launches": {"2": {"stalls": True}}})
    job = run(rig, "", "--max-num-batched-tokens", "400000", "--safe-stall-timeout", "2", *events)
    assert job.wait() == 5 and len(rig.launches) == 2
    log = re.search(r"the attempt's log is in ([^\s\"\\]+)", job.err)[1]
    assert rig.call("diagnose", log, "--json").json()["stage"] == "none"
    (rig.folder / "ours").write_text(job.err)
    assert rig.call("diagnose", "ours", "--json").json()["stage"] == "none"
