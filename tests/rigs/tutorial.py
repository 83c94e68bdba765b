"""Runs the tutorial's commands on the official vLLM with an emulated GPU, and gives the page with what they printed.

In a `console` block, `$` marks a command. A block with no command shows what the server prints next. Where the text
says Ctrl-C, the server is stopped. Run as a module, this rewrites the page.
"""

import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from . import official
from .harness import ROOT, SAFESERVE, wait_for
from .models import write_hub_model
from .official_rig import OfficialRig
from .runnable_models import add_qwen3_checkpoint, add_tokenizer

PAGE = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"^```console\n(.*?)^```$", re.DOTALL | re.MULTILINE)
READY = "the same without safeserve"
# A terminal shows these as one live line, which it erases.
PROGRESS = re.compile(r"\[safeserve\] attempt \d+  \d+:\d\d  .*\n")


class Terminals:
    def __init__(self, rig):
        self.rig, self.server, self.shown = rig, None, 0
        rig.patience = 400
        add_qwen3_checkpoint(add_tokenizer(write_hub_model(rig.folder / "hub", "Qwen/Qwen3-8B", "qwen3-8b")))
        rig.environ = {name: value for name, value in rig.environ.items() if not name.startswith("SAFESERVE_")}
        path = os.pathsep.join([str(Path(SAFESERVE).parent), str(Path(rig.vllm).parent), os.defpath])
        places = {"PATH": path, "HF_HUB_CACHE": rig.folder / "hub", "XDG_STATE_HOME": rig.folder / ".local/state"}
        rig.environ |= {name: str(value) for name, value in places.items()} | {"TZ": "UTC", "no_proxy": "*"}
        rig.emulate("RTX 4090")

    def _as_shown(self, text):
        text = PROGRESS.sub("", text).replace(str(self.rig.folder / "hub"), "~/.cache/huggingface/hub")
        text = re.sub(rf"(pid \d+ on ){re.escape(os.uname().nodename)}", r"\1localhost", text)
        text = text.replace(str(official.environment()), "~/venv")
        return text.replace(str(self.rig.folder), "~")

    def type(self, command):
        run = self.rig.spawn("bash", "-o", "pipefail", "-c", command, merged=True)
        wait_for(lambda: READY in run.err or run.process.poll() is not None, self.rig.patience, lambda: run.err)
        if run.process.poll() is None:
            self.server, self.shown = run, 0
            return self.what_the_server_prints_next()
        assert run.process.returncode == 0, f"{command}\n{run.err}"
        return self._as_shown(run.err)

    def what_the_server_prints_next(self):
        server, start = self.server, self.shown
        line = wait_for(
            lambda: re.compile(f"{READY}.*\n").search(server.err, start), self.rig.patience, lambda: server.err
        )
        self.shown = line.end()
        return self._as_shown(server.err[start : self.shown])

    def play(self, block):
        if not block.startswith("$ "):
            return self.what_the_server_prints_next()
        shown = ""
        for line in block.splitlines():
            if line.startswith("$ "):
                shown += f"{line}\n{self.type(line[2:])}"
        return shown

    def follow(self, step):
        if step[1] is None:
            assert self.server.stop(signal.SIGINT) == 0
            return step[0]
        return f"```console\n{self.play(step[1])}```"


def as_it_runs_today(rig):
    return re.sub(f"{BLOCK.pattern}|Ctrl-C", Terminals(rig).follow, PAGE.read_text(), flags=BLOCK.flags)


if __name__ == "__main__":
    if not official.go_offline():
        sys.exit("The tutorial uses fixed ports, so it needs a network namespace.")
    with tempfile.TemporaryDirectory() as folder:
        rig = OfficialRig(Path(folder))
        try:
            PAGE.write_text(as_it_runs_today(rig))
        finally:
            rig.close()
