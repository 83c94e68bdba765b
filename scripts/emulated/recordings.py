"""Launches, kept by their settings, so that vLLM is started only for those that it has not seen.

A first compile takes memory that a later start does not, so a launch is recorded apart for a cold and a warm compile
cache. The compilations themselves are kept too, by vLLM's own key, to make a cache that is warm in just the right way.
"""

import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from safeserve.files import write_atomically
from tests.rigs import official

from . import launches
from .launches import Recording
from .loads import LOADS

# Raise this after a change to the emulator or to launches.py that could change an outcome.
GENERATION = 1
LAUNCHES_AT_ONCE = min(os.cpu_count(), 4)  # Each takes a core, and 2 to 4 GiB of RAM.


def folder():
    return official.environment().with_name("recordings")


def _name(launch):
    config = Path(launch.model, "config.json").read_text()
    facts = [GENERATION, asdict(launch), official.cards(launch.card).description(), config, LOADS[launch.load](2**20)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:20]


def _find(name, compiled_keys):
    for state in ("warm", "cold"):
        if (path := folder() / f"{name}-{state}.json").exists():
            recording = Recording(**json.loads(path.read_text()))
            is_warm_now = bool(recording.compile_keys) and recording.compile_keys <= compiled_keys
            if is_warm_now == (state == "warm"):
                return recording
    return None


def _record(launch, name, compiled_keys):
    compilations = folder() / "compilations"
    with tempfile.TemporaryDirectory() as cache:
        for key in compiled_keys:
            shutil.copytree(compilations / key, Path(cache, "torch_aot_compile", key))
        recording = launches.run(launch, cache)
        with FileLock(folder() / "compilations.lock"):
            for key in recording.compile_keys - {path.name for path in compilations.iterdir()}:
                shutil.move(Path(cache, "torch_aot_compile", key), compilations / key)
    state = "warm" if recording.compile_keys and recording.compile_keys <= compiled_keys else "cold"
    write_atomically(folder() / f"{name}-{state}.json", json.dumps(asdict(recording)))
    return recording


def play(launch, compiled_keys=frozenset()):
    """The outcome of a launch on a machine whose compile cache holds these keys."""
    name = _name(launch)
    (folder() / "compilations").mkdir(parents=True, exist_ok=True)
    with FileLock(folder() / f"{name}.lock"):
        return _find(name, set(compiled_keys)) or _record(launch, name, set(compiled_keys))
