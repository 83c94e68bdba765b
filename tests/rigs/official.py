"""The official vLLM wheels, on a simulated GPU or on the CPU, and kept on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import loopback
from .models import write_model

RELEASES = ["0.35.0", "0.30.0", "0.11.0"]  # Those that scripts/environments.sh installs, newest first.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
MODEL_FILES = [*TOKENIZER_FILES, "config.json", "generation_config.json", "model.safetensors"]
LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Without these two, building some models looks up the host of FlashInfer's kernels.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}
PLUGINS = {"PYTHONPATH": str(Path(__file__).with_name("plugins"))}
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # Saves importing vLLM again for its engine.
NO_NAMESPACE = "Network namespaces are not allowed here, so only its settings keep vLLM on loopback."
DOWNLOAD = """import sys, huggingface_hub
for name in sys.argv[2:]:
    huggingface_hub.hf_hub_download(sys.argv[1], name)"""


def environment(release=None):
    """The folder in which a release, by default the newest, is installed."""
    newest = Path(os.environ["RIG_VLLM_ENV"])
    return newest.with_name(f"vllm-{release}") if release else newest


def program(name="vllm", release=None):
    return str(environment(release) / "bin" / name)


def installed(release=None):
    """The variables that select a release. Releases that share a cache inspect the model anew at every start."""
    return {"SAFESERVE_VLLM": program(release=release), "VLLM_CACHE_ROOT": str(environment(release) / "cache")}


def go_offline(files=TOKENIZER_FILES):
    """Download these files of the small model, then leave the network for good. Returns whether it could be left."""
    from huggingface_hub import try_to_load_from_cache

    if missing := [name for name in files if not try_to_load_from_cache(SMALL_MODEL, name)]:
        # In a child, because downloading starts threads.
        subprocess.run([sys.executable, "-c", DOWNLOAD, SMALL_MODEL, *missing], check=True)
    return loopback.enter()


def simulated_gpu(fork=True, **spec):
    """The variables for a card described by `simulated_gpu.card.Spec`."""
    return LOOPBACK_ONLY | PLUGINS | (FORK if fork else {}) | {"SIMULATED_GPU": json.dumps(spec)}


def plain_cpu():
    return LOOPBACK_ONLY | PLUGINS | FORK | {"PLAIN_CPU": "1"}


def add_tokenizer(folder):
    from huggingface_hub import hf_hub_download

    for name in TOKENIZER_FILES:
        shutil.copyfile(hf_hub_download(SMALL_MODEL, name, local_files_only=True), folder / name)
    return folder


def model_with_tokenizer(parent, shape, **changes):
    return add_tokenizer(write_model(parent, shape, **changes))
