"""Seeded situations: a model, a card, a release, the user's flags, and true costs that safeserve cannot see."""

import json
import random
from dataclasses import dataclass

from tests.rigs.models import SHAPES
from tests.rigs.standin.ledger import GIB, Flags, Start, World, parameters

CARDS = (8, 12, 16, 24, 32, 48, 80, 96, 141)
RELEASES = ("0.8.5", "0.11.0", "0.15.1", "0.21.0", "0.30.0", "0.35.0", "0.35.0", "0.35.0")
FAULTS = ("profile", "capture", "warmup", "serving", "arrival")


@dataclass
class Situation:
    seed: int
    shape: str
    world: World
    flags: Flags
    locks_length: bool = False
    allows: str = ""
    faults: tuple = ()

    @property
    def model(self):
        return SHAPES[self.shape]

    def start(self, flags=None):
        return Start(self.world, self.model, flags or self.flags)

    @property
    def safe_words(self):
        return ["--safe-lock", "max-model-len"] * self.locks_length + ["--safe-allow", self.allows] * bool(self.allows)


def words_of(flags):
    valued = {
        "--gpu-memory-utilization": flags.utilization,
        "--max-model-len": "auto" if flags.length == -1 else flags.length,
        "--max-num-seqs": flags.seqs,
        "--max-num-batched-tokens": flags.batched,
        "--kv-cache-memory-bytes": flags.cache_bytes,
        "--tensor-parallel-size": flags.tensor_parallel > 1 and flags.tensor_parallel,
        "--compilation-config": flags.capture and json.dumps({"max_cudagraph_capture_size": flags.capture}),
    }
    switches = {"--enforce-eager": flags.eager, "--no-enable-extensible-kv-cache": flags.no_extensible}
    words = [word for flag, value in valued.items() if value for word in (flag, str(value))]
    return words + [flag for flag, on in switches.items() if on]


def _placement(rng):
    """Mostly a tight fit, as people choose; sometimes ample, and sometimes impossible."""
    low, high = rng.choices([(0.55, 0.88), (0.15, 0.55), (0.88, 1.6)], [60, 28, 12])[0]
    while True:
        shape, gib, ranks = rng.choice(list(SHAPES)), rng.choice(CARDS), rng.choice((1, 1, 1, 1, 2, 2, 4, 8))
        in_layers, tables = parameters(SHAPES[shape])
        weights = (in_layers * (0.52 if "awq" in shape else 2) + 2 * tables) / ranks / GIB
        if low < weights / gib < high:
            return shape, gib, ranks, weights


def _add_fault(world, fault, rng):
    if fault == "profile":
        world.forward_factor *= rng.uniform(8, 40)
    elif fault == "capture":
        world.graph_mib, world.graph_estimate_ratio = rng.uniform(50, 220), rng.uniform(0.1, 0.5)
    elif fault == "warmup":
        world.warmup_factor = rng.uniform(3, 12)
    elif fault == "serving":
        world.serving_factor = rng.uniform(8, 30)
    else:
        world.arrivals = {rng.choice(("kv", "capture", "extend", "serve")): rng.uniform(0.04, 0.16) * world.gib}


def situation(seed):
    rng = random.Random(seed)
    shape, gib, ranks, weights = _placement(rng)
    world = World(version=rng.choice(RELEASES), gib=gib, count=ranks, context_gib=rng.uniform(0.3, 0.6))
    world.non_torch_gib = rng.uniform(0.1, 0.8) + (rng.uniform(1, 5) if rng.random() < 0.1 else 0)
    world.compile_gib = rng.choice((0, rng.uniform(0.5, 1.4)))
    world.logits_copies = rng.uniform(2, 4.5) if world.since(17) else rng.choice((3, 9.6, 9.6))
    world.graph_mib, world.graph_estimate_ratio = rng.uniform(4, 20), rng.uniform(0.8, 1.2)
    world.forward_factor = rng.uniform(0.7, 1.5)
    world.neighbour_gib = rng.uniform(0.05, 0.3) * gib if rng.random() < 0.25 else 0
    faults = tuple(rng.sample(FAULTS, rng.choices((0, 1, 2), (45, 40, 15))[0]))
    for fault in faults:
        _add_fault(world, fault, rng)

    def sometimes(chance, *values):
        return rng.choice(values) if rng.random() < chance else None

    limit = SHAPES[shape]["max_position_embeddings"]
    pinned = world.since(11) and sometimes(0.1, int(rng.uniform(0.3, 1.1) * max(0.5, gib - weights) * GIB))
    flags = Flags(
        utilization=sometimes(0.3, 0.8, 0.85, 0.9, 0.95, 0.98),
        length=sometimes(0.4, *(length for length in (4096, 8192, 16384, 32768, 131072) if length <= limit)),
        seqs=sometimes(0.1, 16, 64, 512),
        batched=sometimes(0.1, 4096, 16384),
        cache_bytes=pinned or None,
        tensor_parallel=ranks,
        no_extensible=world.since(34) and rng.random() < 0.15,
    )
    allows = sometimes(0.12, "kv-fp8", "cpu-offload", "more-gpus") or ""
    world.count = min(8, 2 * ranks) if allows == "more-gpus" else ranks
    return Situation(seed, shape, world, flags, bool(flags.length) and rng.random() < 0.2, allows, faults)
