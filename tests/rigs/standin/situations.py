"""Seeded situations: a model, a GPU, a release, the user's flags, and true costs that safeserve cannot see."""

import json
import random
from dataclasses import dataclass

from tests.rigs.models import SHAPES
from tests.rigs.standin.anatomy import weight_bytes
from tests.rigs.standin.ledger import GIB, Flags, Start, World, replayed

CARDS = (8, 12, 16, 24, 32, 48, 80, 96, 141)
RELEASES = ("0.8.5", "0.11.0", "0.15.1", "0.21.0", "0.30.0", "0.35.0", "0.35.0", "0.35.0")
FAULTS = ("profile", "capture", "warmup", "serving", "arrival")
# What vLLM logged on real GPUs in public reports, in GiB: outside PyTorch for one rank and for several, and all graphs.
NON_TORCH_GIB = (0.13, 0.14, 0.14, 0.24, 0.25, 0.25, 0.26, 0.26, 0.41, 0.59, 0.84, 0.87, 1.16, 1.3, 1.44, 1.57, 2.28)
NON_TORCH_GIB_WITH_RANKS = (0.2, 0.55, 0.6, 1.05, 2.07, 2.07, 2.13, 2.21)
GRAPH_GIB = (0.21, 0.26, 0.27, 0.34, 0.39, 0.43, 0.47, 0.52, 0.55, 0.63, 0.78, 0.82, 1.05, 1.09, 1.39, 2.19, 2.43, 3.25)
DEFAULT_GRAPHS, DEFAULT_LARGEST_GRAPH = 51, 512


@dataclass(eq=False)
class Situation:
    shape: str
    world: World
    flags: Flags
    nvml: bool
    locks_length: bool = False
    allows: str = ""
    faults: tuple = ()

    @property
    def model(self):
        return SHAPES[self.shape]

    def start(self, flags=None, launch=1, limit=None):
        compiled = [self.flags.compile_key] if self.world.compiled_before else []
        return Start(self.world, self.model, flags or self.flags, launch, limit, compiled)

    def last_start(self, launches):
        """After these launches, each of which has left its compilation behind."""
        return replayed(self.world, self.model, [self.flags] * self.world.compiled_before + launches, len(launches))

    @property
    def wanted_length(self):
        return self.flags.length or self.model["max_position_embeddings"]

    @property
    def words(self):
        """The user's command line, after the model."""
        flags = self.flags
        drafts = {"method": "ngram", "num_speculative_tokens": flags.drafts, "prompt_lookup_max": 4}
        valued = {
            "--gpu-memory-utilization": flags.utilization,
            "--max-model-len": flags.length,
            "--max-num-seqs": flags.seqs,
            "--max-num-batched-tokens": flags.batched,
            "--kv-cache-memory-bytes": flags.cache_bytes,
            "--tensor-parallel-size": flags.tensor_parallel > 1 and flags.tensor_parallel,
            "--max-loras": flags.lora_slots,
            "--max-lora-rank": flags.lora_slots and flags.lora_rank,
            "--speculative-config": flags.drafts and json.dumps(drafts),
            "--safe-lock": self.locks_length and "max-model-len",
            "--safe-allow": self.allows,
        }
        switches = {"--enable-lora": flags.lora_slots, "--no-enable-extensible-kv-cache": flags.no_extensible}
        words = [word for flag, value in valued.items() if value for word in (flag, str(value))]
        return words + [flag for flag, on in switches.items() if on]


def _placement(rng):
    """Mostly a tight fit, as people choose; sometimes ample, and sometimes impossible."""
    low, high = rng.choices([(0.55, 0.88), (0.15, 0.55), (0.88, 1.6)], [60, 28, 12])[0]
    while True:
        shape, gib, ranks = rng.choice(list(SHAPES)), rng.choice(CARDS), rng.choice((1, 1, 1, 1, 2, 2, 4, 8))
        weights = weight_bytes(SHAPES[shape], Flags(tensor_parallel=ranks)) / GIB
        if low < weights / gib < high and SHAPES[shape]["num_attention_heads"] % ranks == 0:
            return shape, gib, ranks, weights


def _set_graph_costs(world, gib, rng):
    """`gib` is for the default capture sizes. Much of it is the pool, which the largest graph sizes."""
    pool = rng.uniform(0.3, 0.9)
    world.graph_pool_mib = 1024 * gib * pool / DEFAULT_LARGEST_GRAPH
    world.graph_mib = 1024 * gib * (1 - pool) / DEFAULT_GRAPHS


def _ordinary_world(rng, shape, gib, ranks):
    hybrid = "full_attention_interval" in SHAPES[shape]
    world = World(version=rng.choice(RELEASES[3:] if hybrid else RELEASES), gib=gib, count=ranks)
    world.context_gib = rng.uniform(0.3, 0.6)
    world.non_torch_gib = rng.choice(NON_TORCH_GIB if ranks == 1 else NON_TORCH_GIB_WITH_RANKS)
    world.compile_gib, world.compiled_before = rng.uniform(0.5, 1.4), rng.random() < 0.3
    world.encoder_gib = rng.uniform(0.5, 3)
    world.logits_copies = rng.uniform(2, 4.5) if world.since(17) else rng.choice((3, 9.6, 9.6))
    world.forward_factor, world.graph_estimate_ratio = rng.uniform(0.7, 1.5), rng.uniform(0.8, 1.2)
    _set_graph_costs(world, rng.choice(GRAPH_GIB), rng)
    world.overrun_buffers = rng.randint(1, 6)
    world.variation_gib = rng.uniform(0, rng.choice((0.1, 0.9)))
    world.neighbour_gib = rng.uniform(0.05, 0.3) * gib if rng.random() < 0.25 else 0
    return world


def _add_fault(case, fault, rng):
    world, usual = case.world, case.start()
    if fault == "arrival":
        world.arrivals = {rng.choice(("kv", "capture", "extend", "serve")): rng.uniform(0.04, 0.16) * world.gib}
    elif fault == "capture":
        _set_graph_costs(world, rng.uniform(2.5, 11), rng)
        world.graph_estimate_ratio = rng.uniform(0.1, 0.5)
    else:
        units = {"tokens": usual.batched, "sequences": usual.seqs, "context": usual.first_length, "nothing": 1}
        scales_with = rng.choices(list(units), (4, 3, 1.5, 1.5))[0]
        share = rng.uniform(0.04, 0.16) if scales_with == "nothing" else rng.uniform(0.06, 0.4)
        world.overruns.append([fault, scales_with, share * world.gib * GIB / units[scales_with]])


def situation(seed):
    rng = random.Random(seed)
    shape, gib, ranks, weights = _placement(rng)
    world = _ordinary_world(rng, shape, gib, ranks)
    world.seed = seed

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
        lora_slots=("moe" not in shape and sometimes(0.1, 2, 4, 8)) or 0,
        drafts=sometimes(0.08, 2, 3, 5) or 0,
    )
    allows = sometimes(0.12, "kv-fp8", "cpu-offload", "more-gpus") or ""
    if allows == "more-gpus" and ranks < 8 and SHAPES[shape]["num_attention_heads"] % (2 * ranks) == 0:
        world.count = 2 * ranks
    case = Situation(shape, world, flags, rng.random() < 0.7, bool(flags.length) and rng.random() < 0.2, allows)
    case.faults = tuple(rng.sample(FAULTS, rng.choices((0, 1, 2), (45, 40, 15))[0]))
    for fault in case.faults:
        _add_fault(case, fault, rng)
    return case
