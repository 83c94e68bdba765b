"""Who meets a situation: the expert, safeserve and its rivals. Each returns the series of launches that it made."""

import os
import pickle
import shlex
import sys
import tempfile
from pathlib import Path

from safeserve.diagnosis.reader import LogReader
from safeserve.engine.vllm_settings import read_settings
from safeserve.units import GIB
from tests.rigs import official
from tests.rigs.harness import ROOT, Rig, http, wait_for

from .launches import MOST_START_SECONDS
from .replay import LOAD_PATH
from .situation import Series, model_folder

MOST_LAUNCHES = 6  # for everyone, restarts included. It is the default of --safe-attempts.
READY = "the same without safeserve"


def after_the_typed_launch(situation, change):
    series = Series(situation)
    series.launch(situation.words())
    series.launch(situation.words(change))
    return series


def expert(situation):
    return after_the_typed_launch(situation, situation.answer)


def safeserve(situation, say=lambda text: None):
    """As real processes. It sees the GPU and its neighbours through the emulator's NVML."""
    with (
        tempfile.TemporaryDirectory() as folder,
        official.emulated(situation.card, situation.count, release=situation.release) as machine,
    ):
        rig, state = Rig(Path(folder)), Path(folder, "series.pickle")
        del rig.environ["CUDA_VISIBLE_DEVICES"]
        replay = shlex.join([sys.executable, "-m", "scripts.emulated.replay", str(state)])
        rig.environ = machine.environment(rig.environ | {"SAFESERVE_VLLM": replay, "PYTHONPATH": os.fspath(ROOT)})
        rig.patience = MOST_LAUNCHES * MOST_START_SECONDS
        state.write_bytes(pickle.dumps((Series(situation), rig.environ)))
        machine.add_neighbour(int(situation.neighbour_gib * GIB), desktop=situation.desktop)
        latecomer, servers = machine.add_neighbour(), 0
        permissions = ["--safe-allow", situation.allow] if situation.allow else []
        run = rig.serve(model_folder(situation.model), *situation.words(), *permissions)

        def series():
            return pickle.loads(state.read_bytes())[0]

        while True:
            wait_for(lambda seen=servers: run.process.poll() is not None or run.err.count(READY) > seen, rig.patience)
            if run.process.poll() is not None:
                break
            servers += 1
            latecomer.hold(series().arrived_bytes)
            if len(series().steps) >= MOST_LAUNCHES or http(rig.port, LOAD_PATH, {"load": True})[0] != 500:
                run.stop()
                break
        assert "scripts/emulated/replay.py" not in run.err, run.err[-3000:]
        say(run.said)
        return Series(situation, series().steps[:MOST_LAUNCHES])


def auto_length(situation):
    """Plain vLLM with --max-model-len auto, started again after each failure, as a restart policy does."""
    series = Series(situation)
    for _ in range(MOST_LAUNCHES):
        if series.launch(situation.words("--max-model-len auto")).held:
            break
    return series


def diagnose(recording):
    reader = LogReader()
    reader.feed(recording.log.replace("\r", "\n"))
    return reader.diagnosis()


def _responses(situation, words, recording):
    """Changes, of which the script makes the first that changes anything. It is given safeserve's diagnosis."""
    found, card = diagnose(recording), official.cards(situation.card).kind
    stage, figures = found.stage.value, found.figures
    now = read_settings(situation.command(words), {})
    tokens, sequences = situation.batch_limits(words)
    tokens = max(256, tokens // 4)
    sequences = min(tokens, max(8, sequences // 4))
    smaller_batches = f"--max-num-batched-tokens {tokens} --max-num-seqs {sequences}"
    if now.kv_cache_bytes:
        less_cache = f"--kv-cache-memory-bytes {int(0.8 * now.kv_cache_bytes)}"
    else:
        free_share = 1 - (situation.neighbour_gib + situation.arriving_gib) * GIB / card.total_bytes
        less_cache = f"--gpu-memory-utilization {min(now.utilization or 0.92, free_share) - 0.05:.3f}"
    permitted = {
        "more-gpus": f"--tensor-parallel-size {situation.count}",
        "more-memory": "--gpu-memory-utilization 0.92",
        "fewer-loras": f"--max-loras {max(1, (now.max_loras or 1) // 4)}",
    }.get(situation.allow, "")
    if stage == "weights":
        return [permitted]
    if stage == "free_memory":
        first = [f"--gpu-memory-utilization {figures['free_bytes'] / figures['total_bytes'] - 0.01:.3f}"]
    elif stage == "state_blocks":
        first = [f"--max-num-seqs {figures['state_blocks']:.0f}"]
    else:
        first = {
            "kv_too_small": ["--max-model-len auto", smaller_batches],
            "graph_capture": ["--max-cudagraph-capture-size 16", less_cache],
            "kv_alloc": [less_cache],
            "warmup": [smaller_batches, less_cache],
            "serving": [smaller_batches, less_cache],
        }.get(stage, [smaller_batches])
    return [*first, permitted, "--enforce-eager"]


def fixed_responses(situation):
    """What a short script would do: one response to each stage, and eager mode last."""
    series, words = Series(situation), situation.words()
    while not (recording := series.launch(words)).held and len(series.steps) < MOST_LAUNCHES:
        candidates = ([*words, *change.split()] for change in _responses(situation, words, recording))
        words = next((new for new in candidates if situation.settings(new) != situation.settings(words)), None)
        if not words:
            break
    return series
