"""One launch of the official vLLM on an emulated machine, and what came of it."""

import json
import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.rigs import loopback, official
from tests.rigs.harness import free_port, http

from .loads import LOADS

# The slowest cold start, of a large model on two GPUs, takes a third of this on two cores.
MOST_START_SECONDS = 1200
MOST_LOAD_SECONDS = 300
# After a fatal error vLLM gets this long to exit. With several ranks it may never.
LAST_WORDS_SECONDS = 15
# vLLM names a compilation's folder by a hash of all that it depends on. Most models are compiled ahead of time (AOT).
AOT_KEY = re.compile(r"AOT compil.* \S+/(torch_aot_compile/\w+)/")
OTHER_KEY = re.compile(r"Using cache directory: \S+/torch_compile_cache/(\w+)/")


@dataclass(frozen=True)
class Launch:
    """All that decides a launch's outcome, apart from the state of the compile cache."""

    release: str
    card: str
    model: str  # a folder
    words: tuple[str, ...]
    variables: tuple[tuple[str, str], ...] = ()
    count: int = 1
    gib: float | None = None
    neighbour_gib: float = 0  # on the first GPU, from the start
    desktop: bool = False  # whether that neighbour is one
    arriving_gib: float = 0  # what another neighbour takes once the server is up, as far as there is room
    load: str = "hello"


@dataclass
class Recording:
    start_log: str
    load_log: str = ""
    exit_code: int | None = None  # None if the server outlived its load
    replies: dict[str, str] = field(default_factory=dict)  # by path, from a server that came up
    charges: list = field(default_factory=list)  # the driver's, until it came up
    arrived_bytes: int = 0
    held: bool = False  # it answered its load

    @property
    def compile_keys(self):
        """The folders of the compile cache that it used."""
        return set(AOT_KEY.findall(self.start_log) or OTHER_KEY.findall(self.start_log))

    @property
    def compiled(self):
        return "Compiling a graph for" in self.start_log

    @property
    def log(self):
        return self.start_log + self.load_log


def _wait_until_up(server, port, log):
    deadline, failed_at = time.monotonic() + MOST_START_SECONDS, None
    while server.poll() is None:
        if http(port, "/health")[0] == 200:
            return True
        if time.monotonic() > deadline:
            raise TimeoutError(f"vLLM neither came up nor failed:\n{log()[-3000:]}")
        if not failed_at and re.search(r"ERROR .*(failed to start|hit an exception)", log()):
            failed_at = time.monotonic()
        if failed_at and time.monotonic() - failed_at > LAST_WORDS_SECONDS:
            return False
        time.sleep(0.3)
    return False


def _exit_code(server):
    with suppress(subprocess.TimeoutExpired):
        return server.wait(LAST_WORDS_SECONDS)
    return 1


def _try_out(launch, machine, server, port, log):
    if not _wait_until_up(server, port, log):
        code = _exit_code(server)
        return Recording(log(), exit_code=code)
    recording, latecomer = Recording(log()), machine.add_neighbour()
    recording.replies = {path: http(port, path)[1] for path in ("/v1/models", "/metrics")}
    context = json.loads(recording.replies["/v1/models"])["data"][0]["max_model_len"]
    recording.charges = machine.charges()
    recording.arrived_bytes = min(latecomer.hold(0), int(launch.arriving_gib * 2**30))
    latecomer.hold(recording.arrived_bytes)
    seen = len(log())
    status, _ = http(port, *LOADS[launch.load](context), timeout=MOST_LOAD_SECONDS)
    recording.held = status == 200
    if not recording.held and status != 400:
        recording.exit_code = _exit_code(server)
    recording.load_log = log()[seen:]
    return recording


def run(launch, compile_cache):
    """`compile_cache` is the folder for vLLM's compilations: the only state that a launch inherits and leaves."""
    assert loopback.is_the_only_network(), "vLLM may run only where loopback is the only network"
    port = free_port()
    with (
        official.emulated(launch.card, launch.count, launch.gib, launch.release) as machine,
        tempfile.TemporaryDirectory() as scratch,
    ):
        if launch.neighbour_gib:
            machine.add_neighbour(int(launch.neighbour_gib * 2**30), desktop=launch.desktop)
        inherited = {name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ}
        environ = official.on(machine, inherited, scratch) | dict(launch.variables)
        Path(scratch, "torch_compile_cache").symlink_to(compile_cache)
        argv = [official.program(release=launch.release), "serve", launch.model, *launch.words]
        argv += ["--load-format", "dummy", "--host", "127.0.0.1", "--port", str(port)]
        output = Path(scratch, "output")
        with output.open("wb") as file:
            server = subprocess.Popen(argv, env=environ, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        recording = _try_out(launch, machine, server, port, lambda: output.read_bytes().decode(errors="replace"))
    server.wait()  # The machine's end has killed it.
    return recording


def cache_gib(log):
    """On the fullest GPU. With an extensible cache, what is "available" is only a ceiling."""
    final = re.findall(r"Extended KV cache to \d+ blocks \(([\d.]+) GiB", log)
    return min(map(float, final or re.findall(r"Available KV cache memory: ([\d.]+) GiB", log)))
