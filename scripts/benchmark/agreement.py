"""A dozen situations under safeserve twice: on the stand-in, and on the official vLLM with a simulated GPU."""

import json
import sys
import tempfile
from pathlib import Path

from tests.rigs import official
from tests.rigs.harness import Rig

from .product import drive

ESTIMATE = "--no-enable-extensible-kv-cache"
# Each: the model, the card's fields (the two rigs share them), and the user's flags.
SITUATIONS = {
    "fits": ("qwen3-8b", {}, ""),
    "cache too small": ("qwen3-8b", {"gib": 20}, ""),
    "typed context too long": ("qwen3-8b", {"gib": 20}, "--max-model-len 20000"),
    "no cache, large batch": ("qwen3-8b", {}, "--max-num-batched-tokens 24000 --gpu-memory-utilization 0.72"),
    "neighbour": ("qwen3-8b", {"neighbour_gib": 4}, ESTIMATE),
    "weights": ("qwen3-8b", {"gib": 12}, ""),
    "profile run": ("qwen3-8b", {"forward_factor": 60}, ""),
    "pinned cache too large": ("qwen3-8b", {}, "--kv-cache-memory-bytes 12G"),
    "capture": ("qwen3-8b", {"graph_mib": 200}, ""),
    "capture, estimate mode": (
        "qwen3-8b",
        {"graph_mib": 80, "graph_estimate_ratio": 0.1},
        f"{ESTIMATE} --max-model-len 8192",
    ),
    "warm-up, MoE": ("qwen3-30b-moe", {"gib": 64, "warmup_factor": 12}, f"{ESTIMATE} --max-model-len 8192"),
    "serving, TP 2": ("qwen3-8b", {"gib": 16, "count": 2, "serving_factor": 30}, "-tp 2"),
}


def outcome(name, on_official):
    shape, card, flags = SITUATIONS[name]
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder))
        rig.world(**card)
        if on_official:
            rig.environ |= official.simulated_gpu(**card) | official.installed()
            rig.patience = 600
        events = Path(folder, "events")
        try:
            drive(rig, rig.serve(official.model_with_tokenizer(folder, shape), *flags.split(), "--safe-events", events))
        finally:
            rig.close()
        seen = [json.loads(line) for line in events.read_text().splitlines()]
    stages = [event["stage"] for event in seen if event["event"] == "diagnosis"]
    ready = [event["served"] for event in seen if event["event"] == "ready"]
    end = "context {max_model_len:,}, cache {kv_cache_tokens:,}".format(**ready[-1]) if ready else "gave up"
    return " > ".join([*stages, end])


def row(name):
    """Runs in a process of the pool, which stays off the network afterwards."""
    if not official.go_offline():
        print(official.NO_NAMESPACE, file=sys.stderr)
    return f"| {name} | {outcome(name, False)} | {outcome(name, True)} |"


def table(pool):
    heading = ["| Situation (simulated) | Stand-in | Official vLLM |", "| --- | --- | --- |"]
    return "\n".join([*heading, *pool.map(row, SITUATIONS, 1)])
