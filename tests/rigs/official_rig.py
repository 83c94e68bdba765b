"""The harness, with an official vLLM in place of the stand-in."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil

from . import official
from .harness import Rig


class OfficialRig(Rig):
    def __init__(self, folder, nvml_library=None, release=None):
        super().__init__(folder, nvml_library)
        self.release, self.patience, self.events_path = release, 600, folder / "events"
        self.vllm = official.program(release=release)
        self.environ |= official.installed(release) | {"SAFESERVE_EVENTS": str(self.events_path)}
        # vLLM must see the simulated card. On a machine with a real GPU, preflight would then describe the wrong one.
        del self.environ["CUDA_VISIBLE_DEVICES"]
        self.environ["SAFESERVE_NO_PREFLIGHT"] = "1"

    def gpus(self, *gpus):
        super().gpus(*gpus)
        self.environ.pop("SAFESERVE_NO_PREFLIGHT", None)

    def card(self, **spec):
        self.environ |= official.simulated_gpu(**spec)

    def on(self, shape="qwen3-8b", **card):
        """Describe the simulated card, and return the folder of a model."""
        self.card(**card)
        return official.model_with_tokenizer(self.folder, shape)

    def events(self, name):
        return [event for event in map(json.loads, self.events_path.read_text().splitlines()) if event["event"] == name]

    @property
    def stages(self):
        return [event["stage"] for event in self.events("diagnosis")]

    def completion(self, model, prompt="The capital of France is", tokens=4):
        url, direct = f"http://127.0.0.1:{self.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key="none", http_client=direct, max_retries=0) as client:
            answer = client.completions.create(model=str(model), prompt=prompt, max_tokens=tokens, temperature=0)
        return answer.choices[0].text

    def stop_all(self):
        """Stop what still runs, as a user would. Returns the processes that were left behind."""
        for run in self.runs:
            if run.process.poll() is None:
                run.stop()
        ours = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("STANDIN_JOURNAL") == str(self.journal)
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
