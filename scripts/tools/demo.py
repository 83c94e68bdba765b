"""What `scripts/demo` runs."""

import argparse
import ctypes.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import groupby
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI
from rich.console import Console
from rich.style import Style
from rich.text import Text

from safeserve.preflight.gpus import NoGpuInfo
from safeserve.preflight.nvidia import visible_gpus
from tests.rigs import official
from tests.rigs.harness import SAFESERVE, free_port
from tests.rigs.terminal import Terminal

READY = b"the same without safeserve"
PICTURE_COLUMNS = 80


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


def watch(process, terminal):
    """Pass on what safeserve writes until it is serving. Returns each state of the live line, as screen cells."""
    live_lines, passed_on = {}, 0
    while READY not in terminal.raw or not terminal.raw.endswith(b"\n"):
        time.sleep(0.1)
        status, last_row = process.poll(), terminal.rows[-1]
        sys.stdout.buffer.write(terminal.raw[passed_on:])
        sys.stdout.flush()
        passed_on = len(terminal.raw)
        if status is not None:
            sys.exit(f"The demo failed: safeserve exited with {status}.")
        if last_row:
            live_lines[last_row] = terminal.cells(terminal.screen.cursor.y)
    return live_lines


def styled(cells):
    text = Text()
    for (colour, bold), run in groupby(cells, lambda cell: (cell.fg, cell.bold)):
        style = Style(color="yellow" if colour == "brown" else colour, bold=bold)  # pyte's name for ANSI yellow
        text.append("".join(cell.data for cell in run), style)
    return text


def draw(words, terminal, live_lines, path):
    """The screen at the end, under one moment of the live line, which by then has been erased."""
    with open(os.devnull, "w") as nowhere:
        console = Console(record=True, width=terminal.screen.columns, file=nowhere)
        console.print(Text(f"$ safeserve {' '.join(words)}", "bold"))
        for row in range(terminal.screen.cursor.y):
            console.print(styled(terminal.cells(row)), no_wrap=True)
        moments = [row for row in live_lines if row.endswith("%")] or list(live_lines)
        console.print(Text("\nWhile vLLM was starting, the last line was live:", "dim italic"))
        console.print(styled(live_lines[moments[len(moments) // 2]]), no_wrap=True)
        console.save_svg(path, title="vLLM 0.35.0" + ("" if has_driver() else " on a simulated 20 GiB GPU"))
    # The picture must not fetch fonts from anywhere.
    head, _, rest = Path(path).read_text().partition("@font-face")
    Path(path).write_text(head + rest[rest.index(".terminal-") :])


def main():
    warnings.simplefilter("ignore", DeprecationWarning)  # The client frowns on the completions endpoint.
    parser = argparse.ArgumentParser("scripts/demo")
    parser.add_argument("--picture", metavar="FILE.svg")
    picture, port = parser.parse_args().picture, free_port()
    folder = Path(tempfile.mkdtemp(prefix="demo-"))
    words, environ = scene(folder)
    words += ["--host", "127.0.0.1", "--port", str(port), "--safe-quiet"]
    environ = os.environ | environ | official.installed() | {"SAFESERVE_PROFILE_DIR": str(folder / "state")}
    if picture:
        environ |= {"TERM": "xterm", "NO_COLOR": ""}
    elif not sys.stdout.isatty():
        environ["TERM"] = "dumb"  # What is passed on to a file or a pipe should be plain lines.
    terminal = Terminal(PICTURE_COLUMNS if picture else shutil.get_terminal_size().columns)
    process = subprocess.Popen([SAFESERVE, *words], env=environ, cwd=folder, **terminal.streams)
    try:
        live_lines = watch(process, terminal)
        if picture:
            draw(words, terminal, live_lines, picture)
        client = OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=DefaultHttpxClient(trust_env=False)
        )
        answer = client.completions.create(model=words[0], prompt="The capital of France is", max_tokens=8)
    finally:
        process.terminate()
        process.wait()
    (profile,) = (folder / "state").glob("*.yaml")
    print(f"\nThe completion was {answer.choices[0].text!r}.\n\n{profile}:\n{profile.read_text()}")


main()
