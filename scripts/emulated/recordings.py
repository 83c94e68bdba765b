"""Launches, kept by their settings, so that vLLM is started only for those that it has not seen.

A first compile takes memory that a later start does not, so a launch is recorded apart for a cold and a warm compile
cache. The compilations themselves are kept too, by vLLM's own key, to make a cache that is warm in just the right way.
"""

import hashlib
import json
import math
import os
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from safeserve.files import write_atomically
from safeserve.locks import lock
from tests.rigs import official

from . import launches
from .launches import Recording
from .loads import LOADS

# Raise this after a change to the emulator or to launches.py that could change an outcome.
GENERATION = 2
LAUNCHES_AT_ONCE = min(os.cpu_count(), 4)  # Each takes a core, and 2 to 4 GiB of RAM.


def folder():
    return official.environment().with_name("recordings")


def _name(launch):
    config = Path(launch.model, "config.json").read_text()
    facts = [GENERATION, asdict(launch), official.cards(launch.card).description(), config, LOADS[launch.load](2**20)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20]


def _state(recording, compiled_keys):
    return "warm" if recording.compile_keys & compiled_keys else "cold"


def _find(name, compiled_keys):
    for state in ("warm", "cold"):
        if (path := folder() / f"{name}-{state}.json").exists():
            recording = Recording(**json.loads(path.read_text()))
            if _state(recording, compiled_keys) == state:
                return recording
    return None


def _compilation(key):
    return folder() / "compilations" / Path(key).name


def _record(launch, name, compiled_keys):
    with tempfile.TemporaryDirectory() as cache:
        for key in compiled_keys:
            shutil.copytree(_compilation(key), Path(cache, key))
        recording = launches.run(launch, cache)
        with lock(folder() / "compilations.lock", wait_seconds=math.inf):
            for key in recording.compile_keys:
                if not _compilation(key).exists():
                    shutil.move(Path(cache, key), _compilation(key))
    if (path := folder() / f"{name}-{_state(recording, compiled_keys)}.json").exists():
        raise RuntimeError(f"vLLM's compile key is not what it was, so the recordings are outdated: delete {folder()}")
    write_atomically(path, json.dumps(asdict(recording)))
    return recording


def play(launch, compiled_keys=frozenset()):
    """The outcome of a launch on a machine whose compile cache holds these keys."""
    name = _name(launch)
    (folder() / "compilations").mkdir(parents=True, exist_ok=True)
    with lock(folder() / f"{name}.lock", wait_seconds=math.inf):
        return _find(name, set(compiled_keys)) or _record(launch, name, set(compiled_keys))
