"""The official vLLM wheel, on a simulated GPU or on the CPU, and kept on loopback."""

import json
import os
import shutil
from pathlib import Path

from .models import write_model

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PLUGINS = {"PYTHONPATH": str(Path(__file__).with_name("plugins"))}


def program(name="vllm"):
    return str(Path(os.environ["RIG_VLLM_ENV"]) / "bin" / name)


def simulated_gpu(fork=True, **spec):
    """The variables for a card described by `simulated_gpu.card.Spec`. Forking saves importing vLLM twice."""
    method = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"} if fork else {}
    return LOOPBACK_ONLY | PLUGINS | method | {"SIMULATED_GPU": json.dumps(spec), "HF_HUB_OFFLINE": "1"}


def plain_cpu():
    return LOOPBACK_ONLY | PLUGINS | {"PLAIN_CPU": "1"}


def model_with_tokenizer(parent, shape, **changes):
    from huggingface_hub import hf_hub_download

    folder = write_model(parent, shape, **changes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMALL_MODEL, name), folder / name)
    return folder
