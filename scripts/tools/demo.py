"""What `scripts/demo` runs."""

import argparse
import ctypes.util
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI
from rich.console import Console
from rich.text import Text

from safeserve.preflight.gpus import NoGpuInfo
from safeserve.preflight.nvidia import visible_gpus
from tests.rigs import official
from tests.rigs.harness import SAFESERVE, free_port

SHOWN = ("[safeserve]", "Available KV cache", "ValueError: To serve", "Engine core initialization failed")


def has_driver():
    """Asked without loading NVML, which may start threads, and a process with threads cannot enter a namespace."""
    return bool(ctypes.util.find_library("nvidia-ml"))


def scene(folder):
    if not official.go_offline(official.MODEL_FILES if has_driver() else official.TOKENIZER_FILES):
        print(official.NO_NAMESPACE)
    try:
        name = visible_gpus(os.environ)[0].name
    except NoGpuInfo:
        print("There is no GPU here, so the real vLLM runs on a SIMULATED 20 GiB card, and its answer is not text.")
        official.model_with_tokenizer(folder, "qwen3-8b")
        return ["qwen3-8b"], official.simulated_gpu(gib=20)
    print(f"Running on the {name}, with a cache made too small on purpose, and no preflight to catch that.")
    return [official.SMALL_MODEL, "--kv-cache-memory-bytes", "100M", "--safe-no-preflight"], official.LOOPBACK_ONLY


def draw(words, lines, path):
    with open(os.devnull, "w") as nowhere:
        console = Console(record=True, width=132, file=nowhere)
        console.print(Text(f"$ safeserve {' '.join(words)}", "bold"))
        for line in lines:
            ours = line.startswith("[safeserve]")
            console.print(Text(line, "green" if ours else "dim"), no_wrap=not ours, overflow="ellipsis")
        console.save_svg(path, title="vLLM 0.35.0 on a simulated 20 GiB GPU (most of vLLM's own lines left out)")
    # The picture must not fetch fonts from anywhere.
    head, _, rest = Path(path).read_text().partition("@font-face")
    Path(path).write_text(head + rest[rest.index(".terminal-") :])


def main():
    warnings.simplefilter("ignore", DeprecationWarning)  # The client frowns on the completions endpoint.
    parser = argparse.ArgumentParser("scripts/demo")
    parser.add_argument("--picture", metavar="FILE.svg")
    picture, port = parser.parse_args().picture, free_port()
    folder = Path(tempfile.mkdtemp(prefix="safeserve-demo-"))
    words, environ = scene(folder)
    words += ["--host", "127.0.0.1", "--port", str(port)]
    environ = os.environ | environ | official.installed() | {"SAFESERVE_PROFILE_DIR": str(folder / "state")}
    process = subprocess.Popen(
        [SAFESERVE, *words], env=environ, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    lines = []
    try:
        for line in process.stdout:
            print(line, end="")
            if any(words in line for words in SHOWN) and not line.startswith("ValueError"):
                lines.append(line.rstrip().replace(str(folder), "."))
            if "the same without safeserve" in line:
                break
        else:
            sys.exit(f"The demo failed: safeserve exited with {process.wait()}.")
        client = OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=DefaultHttpxClient(trust_env=False)
        )
        answer = client.completions.create(model=words[0], prompt="The capital of France is", max_tokens=8)
    finally:
        process.terminate()
        process.communicate()
    (profile,) = (folder / "state").glob("*.yaml")
    print("\nIn short:", *lines, sep="\n")
    print(f"\nThe completion was {answer.choices[0].text!r}.\n\n{profile}:\n{profile.read_text()}")
    if picture:
        draw(words, lines, picture)


main()
