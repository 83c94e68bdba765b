"""What a start of vLLM does with a card's memory, in each sizing mode. Its costs are invented."""

import random
from dataclasses import dataclass, field

from . import NEWEST
from .anatomy import Blocks, weight_bytes

MIB, GIB = 2**20, 2**30
# A step of more tokens stands for a busy hour, with every sequence in use. A test request is shorter.
SHORTEST_BUSY_STEP = 64


@dataclass
class World:
    version: str = NEWEST
    gib: float = 24
    count: int = 1
    context_gib: float = 0.4
    neighbour_gib: float = 0
    arrivals: dict = field(default_factory=dict)
    non_torch_gib: float = 0
    compile_gib: float = 0
    logits_copies: float = 4
    graph_mib: float = 10
    graph_estimate_ratio: float = 1
    forward_factor: float = 1
    warmup_factor: float = 1
    serving_factor: float = 1
    graph_pool_mib: float = 0  # for each token of the largest graph, which is captured first and costs the most
    encoder_gib: float = 2  # the peak of a vision tower
    # Costs that no estimate foresees: [step, what it grows with, bytes for each]. See `Start.overrun`.
    overruns: list = field(default_factory=list)
    piece_mib: float = 0  # a step allocates in pieces of this size, and an OOM shows only the last; 0 is all at once
    variation_gib: float = 0  # each launch takes up to this much more outside PyTorch
    seed: int = 0
    shared_card: str | None = None  # the ledger of a card that other processes take memory from too
    no_virtual_memory: bool = False  # as under WSL2
    # The rest is behaviour, which `server.py` reads.
    behaviour: dict = field(default_factory=dict)

    def since(self, minor, patch=0):
        return tuple(map(int, self.version.split(".")[1:3])) >= (minor, patch)


@dataclass(frozen=True)
class Flags:
    utilization: float | None = None
    length: int | None = None  # -1 is `auto`
    seqs: int | None = None
    batched: int | None = None
    cache_bytes: int | None = None
    capture: int | None = None
    piecewise: bool = False
    eager: bool = False
    fp8: bool = False
    tensor_parallel: int = 1
    offload_gib: float = 0
    no_extensible: bool = False
    text_only: bool = False
    lora_slots: int = 0
    lora_rank: int = 16
    drafts: int = 0  # speculative tokens


def grid(largest, spacing):
    """From 0.34 a limit on capture sizes brings these grids, whose spacing is the power of two below `spacing`."""
    sizes = [1]
    while sizes[-1] < largest:
        gap = 2 ** max(0, int(spacing(sizes[-1])).bit_length() - 1)
        sizes.append(min(largest, sizes[-1] - sizes[-1] % gap + gap))
    return set(sizes)


class Failed(Exception):
    def __init__(self, stage, tried=0, free=0):
        self.stage, self.tried, self.free = stage, tried, max(0, free)


class Start:
    """Runs the ledger on construction. `failure` is None if the server would come up.

    `launch` picks this start's share of the variation, and None is the worst. `limit` caps what `auto` may choose.
    """

    def __init__(self, world, model, flags, launch=1, limit=None):
        self.world, self.model, self.flags = world, model, flags
        varies = launch and world.variation_gib
        self.variation = world.variation_gib * GIB * (random.Random(f"{world.seed} {launch}").random() if varies else 1)
        self.total = world.gib * GIB
        self.foreign = world.neighbour_gib * GIB
        self.used = world.context_gib * GIB
        self.extensible = world.since(34) and not (flags.no_extensible or flags.cache_bytes or world.no_virtual_memory)
        self.utilization = flags.utilization or (1.0 if self.extensible else 0.92 if world.since(20) else 0.9)
        self.full_length = limit or model["max_position_embeddings"]
        self.length = self.full_length if flags.length in (None, -1) else flags.length
        self.first_length = self.length
        large = world.gib >= 70
        self.batched = flags.batched or (8192 if large else 2048)
        self.seqs = flags.seqs or min(1024 if large else 256, self.batched if world.since(15) else 1024)
        largest = min(
            flags.capture or (min(512, 2 * self.seqs * (1 + flags.drafts)) if world.since(11) else 512), self.batched
        )
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]
        if flags.capture and world.since(34):
            prefill = grid(largest, lambda size: min(size, max(8, size / 4)))
            sizes = sorted(prefill | grid(min(largest, self.seqs), lambda size: 0.65 * size ** (2 / 3)))
        self.sizes = [] if flags.eager else [size for size in sizes if size <= largest]
        self.blocks = Blocks(world, model, flags, self.batched)
        self.passed, self.captured, self.failure = [], 0, None
        try:
            self.run()
        except Failed as failure:
            self.failure = failure

    @property
    def free(self):
        return self.total - self.foreign - self.used

    def arrive(self, moment):
        self.foreign += min(max(0, self.free), self.world.arrivals.get(moment, 0) * GIB)

    def need(self, stage, size, pieces=1):
        if size > self.free:
            raise self.refusal(stage, size / pieces, max(0, self.free) % (size / pieces))

    def refusal(self, stage, size, free):
        piece = min(size, self.world.piece_mib * MIB or size)
        return Failed(stage, piece, free if piece == size else max(0, free) % piece)

    def overrun(self, step, tokens, context):
        units = {"nothing": 1, "tokens": tokens, "sequences": self.seqs, "context": context}
        return sum(each * units[follows] for where, follows, each in self.world.overruns if where == step)

    def forward(self, tokens):
        width = 3 * self.model["intermediate_size"] / self.flags.tensor_parallel + 4 * self.model["hidden_size"]
        return 2 * tokens * width * self.world.forward_factor

    @property
    def sampler(self):
        return 4 * self.world.logits_copies * self.seqs * (1 + self.flags.drafts) * self.model["vocab_size"]

    @property
    def encoder(self):
        sees = self.model.get("vision_config", {}).get("depth") and not self.flags.text_only
        return self.world.encoder_gib * GIB if sees else 0

    def longest(self, cache):
        low, high, blocks = 0, self.full_length, cache // self.blocks.bytes - self.extensible
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.blocks.for_request(middle) <= blocks else (low, middle - 1)
        return low

    def check_cache(self, cache):
        self.cache = cache
        if cache <= 0 or (self.flags.length == -1 and not self.longest(cache)):
            raise Failed("kv_none")
        if self.flags.length == -1:
            self.length = min(self.length, self.longest(cache))
        elif self.length > self.longest(cache):
            raise Failed("kv_too_small")

    def check_state_blocks(self):
        full_graphs = self.sizes and not self.flags.piecewise
        if self.blocks.for_states and full_graphs and self.world.since(21) and self.seqs > self.block_count:
            raise Failed("state_blocks")

    def run(self):
        world, flags = self.world, self.flags
        self.startup_free, requested = self.free, self.utilization * self.total
        if self.free < 0:
            raise Failed("context")
        if world.since(9, 1) and not self.extensible and self.free < requested:
            raise Failed("free_memory")
        self.load()
        self.profile()
        self.graph_bytes = world.graph_mib * MIB * (0.5 if flags.piecewise else 1)
        self.pool_bytes = world.graph_pool_mib * MIB * max(self.sizes, default=0)
        self.all_graph_bytes = self.pool_bytes + len(self.sizes) * self.graph_bytes
        self.estimate = 0
        if world.since(20) and not (self.extensible or flags.cache_bytes):
            self.estimate = self.all_graph_bytes * world.graph_estimate_ratio
        charged = self.consumed if world.since(9, 1) else self.total - self.free
        self.available = flags.cache_bytes or requested - charged - self.activation - self.estimate
        self.passed.append("profiled")
        self.check_cache(self.available)
        self.tentative_length = self.length
        self.passed.append("planned")
        self.check_state_blocks()
        self.arrive("kv")
        if not self.extensible:
            self.need("kv_alloc", self.cache, 1 if world.since(34) else self.model["num_hidden_layers"])
            self.used += self.cache
        self.capture()
        self.warmup = self.sampler * world.warmup_factor + self.overrun("warmup", self.batched, self.first_length)
        self.need("warmup", self.warmup)
        if self.extensible:
            self.extend(requested)
        self.passed.append("ready")

    def load(self):
        self.weights = weight_bytes(self.model, self.flags)
        self.passed.append("loading")
        self.need("weights", self.weights, 200)
        self.used += self.weights
        self.passed.append("loaded")

    def profile(self):
        self.arrive("profile")
        outside = self.world.non_torch_gib * GIB + self.variation
        self.used += outside
        self.consumed = self.weights + outside
        peaks = {
            "encoder": self.encoder,
            "forward": self.forward(self.batched) + self.overrun("profile", self.batched, self.first_length),
            "compile": 0 if self.flags.eager else self.world.compile_gib * GIB,
            "sampler": self.sampler,
        }
        for stage, size in peaks.items():
            if size:
                self.need(stage, size)
        self.activation = max(peaks.values())

    def capture(self):
        self.arrive("capture")
        if self.sizes:
            self.need("capture", self.pool_bytes + self.graph_bytes)
        self.used += self.pool_bytes
        self.captured = min(len(self.sizes), int(max(0, self.free) // self.graph_bytes))
        self.used += self.captured * self.graph_bytes
        if self.captured < len(self.sizes):
            raise Failed("capture", self.graph_bytes, self.free)
        self.passed.append("captured")

    def extend(self, requested):
        # Warm-up, unlike the profile run, is over before compiling can add to its peak.
        peak = max(self.forward(self.batched), self.warmup, self.encoder)
        room = min(requested - (self.startup_free - self.free), self.free - max(GIB, 0.75 * peak)) - peak
        self.passed.append("measured")
        self.check_cache(max(0, min(room, self.available)))
        self.arrive("extend")
        self.need("extend", self.cache)
        self.used += self.cache

    @property
    def cache_tokens(self):
        return int(self.concurrency * self.length)

    @property
    def concurrency(self):
        return self.block_count / self.blocks.for_request(self.length)

    @property
    def block_count(self):
        return int(self.cache // self.blocks.bytes)

    def requests_at_once(self, tokens):
        return min(self.seqs, self.block_count / self.blocks.for_request(tokens))

    def step_failure(self, tokens):
        """The OOM, if any, of a serving step over this many prompt tokens."""
        free = self.free - min(max(0, self.free), self.world.arrivals.get("serve", 0) * GIB)
        size = self.forward(min(tokens, self.batched)) * self.world.serving_factor
        if tokens > SHORTEST_BUSY_STEP:
            size += self.overrun("serving", min(tokens, self.batched), tokens)
        # An extensible cache also caps PyTorch's allocator half a GiB short.
        return self.refusal("serving", size, free) if size > free - (GIB / 2 if self.extensible else 0) else None

    @property
    def serves(self):
        """Whether it comes up and then survives a prompt of its full length."""
        return not self.failure and not self.step_failure(self.length - 1)
