"""The harness, with an official vLLM in place of the stand-in."""

import json
import re
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import psutil

from . import official
from .harness import Rig
from .runnable_models import add_qwen3_checkpoint, write_runnable_model

DUMMY = ["--load-format", "dummy"]
# On an RTX 4090 the small model starts with these, but a long prompt's logprobs then find no room.
NO_HEADROOM = ["--enforce-eager", "--max-num-seqs=16", "--max-num-batched-tokens=1K", "--kv-cache-memory-bytes=22800M"]


class OfficialRig(Rig):
    """Preflight is off until `foresee`, so that vLLM meets the failures that safeserve would otherwise prevent."""

    def __init__(self, folder, release=None):
        super().__init__(folder)
        self.release, self.patience, self.events_path = release, 600, folder / "events"
        self.vllm, self.machine, self._cleanup = official.program(release=release), None, ExitStack()
        self.environ |= official.installed(release) | {"SAFESERVE_EVENTS": str(self.events_path)}
        self.environ["SAFESERVE_NO_PREFLIGHT"] = "1"
        self.environ["RIG_MARK"] = secrets.token_hex(8)  # Not a path, which a rehearsal would not pass on.
        del self.environ["CUDA_VISIBLE_DEVICES"]

    def foresee(self):
        del self.environ["SAFESERVE_NO_PREFLIGHT"]

    def emulate(self, card="RTX 4090", **options):
        """Put everything that this rig starts on an emulated machine."""
        self.machine = self._cleanup.enter_context(official.emulated(card, release=self.release, **options))
        self.environ = official.on(self.machine, self.environ, self.folder / "compiled")
        return self.machine

    def model(self, name="qwen3-0.6b", **changes):
        """A dense Qwen3 gets a checkpoint. Any other model needs DUMMY."""
        folder = write_runnable_model(self.folder, name, **changes)
        return add_qwen3_checkpoint(folder) if re.fullmatch(r"qwen3-[\d.]+b", name) else folder

    def small_model(self):
        """Qwen3-0.6B's cache, 4.4 GiB for its whole context, in few layers, which are quick to start."""
        return self.model(num_hidden_layers=4, num_attention_heads=56, num_key_value_heads=56)

    def close(self):
        super().close()
        self._cleanup.close()

    def events(self, name):
        return [event for event in map(json.loads, self.events_path.read_text().splitlines()) if event["event"] == name]

    @property
    def stages(self):
        return [event["stage"] for event in self.events("diagnosis")]

    def completion(self, model, prompt="The capital of France is", tokens=4):
        """Its `text` is nonsense on an emulated GPU."""
        url, direct = f"http://127.0.0.1:{self.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key="none", http_client=direct, max_retries=0) as client:
            answer = client.completions.create(model=str(model), prompt=prompt, max_tokens=tokens, temperature=0)
        assert answer.usage.completion_tokens == tokens
        return answer.choices[0]

    def stop_all(self):
        """Stop what still runs, as a user would. Returns the processes that were left behind."""
        for run in self.runs:
            if run.process.poll() is None:
                run.stop()
        ours = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("RIG_MARK") == self.environ["RIG_MARK"]
        ]
        return psutil.wait_procs(ours, 10)[1]


@contextmanager
def oracle(script, environ, release=None):
    """Run a script of this folder in vLLM's environment. Yields a function that trades one JSON line with it."""
    argv = [official.program("python", release), Path(__file__).with_name(script)]
    with subprocess.Popen(argv, env=environ, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(question):
            print(json.dumps(question), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
