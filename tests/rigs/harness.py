"""Runs the real `safeserve` command against a rig, in a folder of its own."""

import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest.mock import patch

import psutil
import yaml

from . import nvml
from .models import write_model

ROOT = Path(__file__).parents[2]
SAFESERVE = str(Path(sys.executable).with_name("safeserve"))
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PORTS_GIVEN = count()
FAULT = "a fault in safeserve"  # It carries on after one, so every test looks for these words.


def free_port():
    """Below the range that the kernel gives to outgoing connections, and apart from other test processes' ports."""
    while True:
        port = 10000 + os.getpid() % 200 * 100 + next(PORTS_GIVEN) % 100
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_for(condition, seconds=30, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def http(port, path, body=None, key=None, timeout=60):
    """The status and the text; the status is 0 when nothing answers."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), headers)
    try:
        with DIRECT.open(request, timeout=timeout) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


class Output:
    @property
    def said(self):
        return "\n".join(re.findall(r"^\[safeserve\] (.*)", self.err, re.MULTILINE))

    def json(self):
        self.wait()
        return json.loads(self.out)


@dataclass
class Printed(Output):
    code: int
    out: str
    err: str

    def wait(self):
        return self.code


class Run(Output):
    def __init__(self, argv, environ, stem, patience, merged=False, **options):
        """With `merged`, standard output goes to `err` too, as in a terminal."""
        self.out_path, self.err_path, self.patience = stem.with_suffix(".out"), stem.with_suffix(".err"), patience
        with self.out_path.open("wb") as out, self.err_path.open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": err if merged else out, "stderr": err}
            options = streams | {"cwd": stem.parent} | options
            self.process = subprocess.Popen([str(word) for word in argv], env=environ, **options)

    @property
    def out(self):
        return self.out_path.read_text(errors="replace")

    @property
    def err(self):
        return self.err_path.read_text(errors="replace")

    def until(self, text, times=1):
        def seen():
            ended = self.process.poll() is not None
            assert "planted" in self.err or FAULT not in self.err, self.err
            if (self.err + self.out).count(text) >= times:
                return True
            assert not ended, f"exited {self.process.returncode} before {text!r}:\n{self.err[-4000:]}"
            return False

        wait_for(seen, self.patience, lambda: f"{text!r}:\n{self.err[-4000:]}")
        return self

    def ready(self, times=1):
        return self.until("the same without safeserve", times)

    def wait(self):
        wait_for(lambda: self.process.poll() is not None, self.patience, lambda: f"the exit:\n{self.err[-4000:]}")
        assert 'safeserve/cli/main.py", line' not in self.err, self.err
        assert "planted" in self.err or FAULT not in self.err, self.err
        return self.process.returncode

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    @property
    def profile_path(self):
        return Path(re.findall(r"saved the (?:pinned )?profile to (.*)", self.said)[-1])

    @property
    def profile(self):
        return yaml.safe_load(self.profile_path.read_text())


class Rig:
    """By default vLLM is the stand-in, there is no NVML, and the hub is off."""

    def __init__(self, folder, nvml_library=None):
        self.folder, self.nvml_library = folder, nvml_library
        self.port, self.patience, self.runs = free_port(), 40, []
        self.store, self.journal = folder / "store", folder / "launches.jsonl"
        self.vllm = folder / "bin" / "vllm"
        self.vllm.parent.mkdir(parents=True)
        code = f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nfrom tests.rigs.standin import run\nrun()\n"
        self.vllm.write_text(f"#!{sys.executable}\n{code}")
        self.vllm.chmod(0o755)
        own = ("SAFESERVE_", "VLLM_", "CUDA_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "NOTIFY_SOCKET")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        self.environ = inherited | {
            "SAFESERVE_VLLM": str(self.vllm),
            "SAFESERVE_PROFILE_DIR": str(self.store),
            "SAFESERVE_TERMINATION_LOG": str(folder / "termination-log"),
            "STANDIN_JOURNAL": str(self.journal),
            "HF_HUB_OFFLINE": "1",
            "HF_TOKEN_PATH": str(folder / "token"),
            "CUDA_VISIBLE_DEVICES": "",  # On a machine with real GPUs, too.
        }

    def model(self, shape="qwen3-8b", name=None, **changes):
        return write_model(self.folder / "models", shape, name, **changes)

    def world(self, **fields):
        self.environ["STANDIN"] = json.dumps(fields)

    def gpus(self, *gpus):
        nvml.describe(self.folder / "nvml.txt", gpus)
        self.environ |= {"LD_LIBRARY_PATH": str(self.nvml_library), "STUB_NVML": str(self.folder / "nvml.txt")}
        self.environ.pop("CUDA_VISIBLE_DEVICES", None)

    def share_card(self, gib=24):
        """Show one GPU whose memory the servers really share. Returns the fields that a rig's GPU then needs."""
        ledger = str(self.folder / "card.ledger")
        self.gpus(nvml.StubGpu(gib, ledger=ledger))
        return {"gib": gib, "shared_card": ledger}

    def spawn(self, *argv, env=None, **options):
        run = Run(argv, self.environ | (env or {}), self.folder / f"run{len(self.runs)}", self.patience, **options)
        self.runs.append(run)
        return run

    def safeserve(self, *words, **options):
        return self.spawn(SAFESERVE, *words, **options)

    def call(self, *words, env=None):
        """A command that only prints, run in this process, which takes a tenth of the time."""
        from safeserve.cli.main import main

        if "STUB_NVML" in self.environ:  # Only a new process loads that library.
            run = self.safeserve(*words, env=env)
            return Printed(run.wait(), run.out, run.err)
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        before = os.getcwd()
        os.chdir(self.folder)
        try:
            with (
                patch.dict(os.environ, self.environ | (env or {}), clear=True),
                redirect_stdout(out),
                redirect_stderr(err),
            ):
                code = main([str(word) for word in words])
        finally:
            os.chdir(before)
        printed = Printed(code, *(stream.buffer.getvalue().decode(errors="replace") for stream in (out, err)))
        assert FAULT not in printed.err, printed.err
        return printed

    @property
    def address(self):
        return ["--host", "127.0.0.1", "--port", str(self.port)]

    def serve(self, *words, **options):
        return self.safeserve(*words, *self.address, **options)

    def hurried(self, *words):
        """safeserve with its long waits cut to a second or less."""
        code = """import sys
from safeserve.cli.main import main
from safeserve.probes import health
from safeserve.report import progress
from safeserve.run import loop
progress._LONG_BUILD_SECONDS = 0.5
health.POLL_SECONDS = health._SURVIVED_SECONDS = health._HUNG_SECONDS = loop.HEALTHY_SECONDS = 0.9
sys.exit(main())"""
        return self.spawn(sys.executable, "-c", code, *words, *self.address)

    def complete(self, prompt="Hi", key=None, **body):
        return http(self.port, "/v1/completions", {"prompt": prompt, "max_tokens": 1, **body}, key)[0]

    def context(self, key=None):
        return json.loads(http(self.port, "/v1/models", key=key)[1])["data"][0]["max_model_len"]

    def until_healthy(self, run):
        wait_for(lambda: http(self.port, "/health")[0] == 200 or run.process.poll() is not None, self.patience)
        assert run.process.poll() is None, (run.out + run.err)[-4000:]
        return run

    @property
    def launches(self):
        text = self.journal.read_text() if self.journal.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def flag(self, name, launch=-1):
        argv = self.launches[launch]["argv"]
        return next((argv[at + 1] for at in reversed(range(len(argv))) if argv[at] == name), None)

    @property
    def survivors(self):
        return [pid for launch in self.launches for pid in launch["pids"] if is_running(pid)]

    def close(self):
        for run in self.runs:
            if run.process.poll() is None:
                family = []
                with suppress(psutil.Error):
                    family = psutil.Process(run.process.pid).children(recursive=True)
                run.process.kill()
                run.process.wait()
                for member in family:
                    with suppress(psutil.Error):
                        member.kill()
        # A journal's ids may be stale or from another namespace, so only processes that name this rig are ended.
        for pid in self.survivors:
            with suppress(psutil.Error):
                if psutil.Process(pid).environ().get("STANDIN_JOURNAL") == str(self.journal):
                    os.kill(pid, signal.SIGKILL)
