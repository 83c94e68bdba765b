"""What `scripts/demo` runs."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI
from rich.console import Console
from rich.style import Style
from rich.text import Text

from safeserve.emulator import EmulatorError
from tests.rigs import official
from tests.rigs.harness import SAFESERVE, free_port
from tests.rigs.runnable_models import add_qwen3_checkpoint, write_runnable_model
from tests.rigs.terminal import Terminal

READY = b"the same without safeserve"
PICTURE_COLUMNS = 100
MODEL, CARD = "qwen3-8b", "RTX 4090"
# People raise the batch limit for throughput. vLLM's profile run then takes a step of that size.
FLAGS = ["--max-model-len", "8192", "--max-num-batched-tokens", "131072", "--enforce-eager"]


def put_on_an_emulated_card(folder, cleanup):
    """Returns the variables for it. The model's checkpoint holds zeros, and takes no disk."""
    add_qwen3_checkpoint(write_runnable_model(folder, MODEL))
    machine = cleanup.enter_context(official.emulated(CARD))
    environ = os.environ | official.installed() | {"SAFESERVE_PROFILE_DIR": str(folder / "state")}
    return official.on(machine, environ | {"CUDA_VISIBLE_DEVICES": "0"}, folder / "compiled")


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
        text.append("".join(cell.data for cell in run).replace(str(official.environment()), "~/venv"), style)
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
        console.save_svg(path, title=f"vLLM {official.RELEASES[0]} on an emulated {CARD}")
    # The picture must not fetch fonts from anywhere.
    head, _, rest = Path(path).read_text().partition("@font-face")
    Path(path).write_text(head + rest[rest.index(".terminal-") :])


def show(picture, cleanup):
    folder, port = Path(tempfile.mkdtemp(prefix="demo-")), free_port()
    print(
        f"The unmodified vLLM runs on an EMULATED {CARD}: its memory behaves as a real GPU's, but nothing is computed."
    )
    environ = put_on_an_emulated_card(folder, cleanup)
    words = [MODEL, *FLAGS, "--host", "127.0.0.1", "--port", str(port), "--safe-quiet"]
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
    print(f"\nA request got its {answer.usage.completion_tokens} tokens.\n\n{profile}:\n{profile.read_text()}")


def main():
    warnings.simplefilter("ignore", DeprecationWarning)  # The client frowns on the completions endpoint.
    parser = argparse.ArgumentParser("scripts/demo")
    parser.add_argument("--picture", metavar="FILE.svg")
    picture = parser.parse_args().picture
    if not official.go_offline():
        print(official.NO_NAMESPACE)
    try:
        with ExitStack() as cleanup:
            show(picture, cleanup)
    except EmulatorError as error:
        sys.exit(f"The demo failed: {error}")


main()
