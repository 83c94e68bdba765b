"""What a start of vLLM does with a GPU's memory, in each sizing mode. Its costs are invented."""

import math
import random
from dataclasses import dataclass, field, replace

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
    compile_gib: float = 0  # the peak of a start that finds nothing in the compile cache
    compiled_before: bool = False  # the first launch finds its own compilation there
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
    overrun_buffers: int = 1  # Each overrun is this many buffers, and an OOM shows only the one that did not fit.
    variation_gib: float = 0  # each launch takes up to this much more outside PyTorch
    seed: int = 0
    shared_card: str | None = None  # the ledger of a GPU that other processes take memory from too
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
    quantization: str | None = None
    tensor_parallel: int = 1
    offload_gib: float = 0
    no_extensible: bool = False
    text_only: bool = False
    lora_slots: int = 0
    lora_rank: int = 16
    drafts: int = 0  # speculative tokens
    step_tokens: int | None = None  # the caps on a step while serving
    step_seqs: int | None = None

    @property
    def compile_key(self):
        """vLLM files a compilation under all but these settings. `auto` compiles for the model's whole context."""
        others = {"utilization": None, "cache_bytes": None, "step_tokens": None, "step_seqs": None}
        return replace(self, length=None if self.length == -1 else self.length, no_extensible=False, **others)


def grid(largest, spacing):
    """From 0.34 a limit on capture sizes brings these grids, whose spacing is the power of two below `spacing`."""
    sizes = [1]
    while sizes[-1] < largest:
        gap = 2 ** max(0, int(spacing(sizes[-1])).bit_length() - 1)
        sizes.append(min(largest, sizes[-1] - sizes[-1] % gap + gap))
    return set(sizes)


class Failed(Exception):
    beyond_cap = 0  # what was free besides, but above the cap on PyTorch's allocator
    step = None  # the tokens and requests of the step that served

    def __init__(self, stage, tried=0, free=0, site=""):
        self.stage, self.tried, self.free, self.site = stage, tried, max(0, free), site


def refusal(stage, free, buffers):
    """The OOM of the first buffer that does not fit. `buffers` has a site, its bytes and its count of equal buffers."""
    for site, size, count in buffers:
        if size > max(0, free):
            return Failed(stage, size / count, max(0, free) % (size / count), site)
        free -= size
    return None


def total(buffers):
    return sum(size for _, size, _ in buffers)


class Start:
    """Runs the ledger on construction. `failure` is None if the server would come up.

    `launch` picks this start's share of the variation, and None is the worst. `limit` caps what `auto` may choose.
    `compiled` holds the keys in the compile cache.
    """

    def __init__(self, world, model, flags, launch=1, limit=None, compiled=()):
        self.world, self.model, self.flags = world, model, flags
        self.compiles = not flags.eager and flags.compile_key not in compiled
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
        self.step_tokens, self.step_seqs = flags.step_tokens or self.batched, flags.step_seqs or self.seqs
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
        self.take(stage, [("", size, pieces)])

    def take(self, stage, buffers):
        if failure := refusal(stage, self.free, buffers):
            raise failure

    def overrun(self, step, tokens, seqs, context):
        """Its site is named after what it follows. It comes first, so the buffer that fails may be a bystander."""
        units = {"nothing": 1, "tokens": tokens, "sequences": seqs, "context": context}
        overruns = [(follows, each) for where, follows, each in self.world.overruns if where == step]
        return [(follows, each * units[follows], self.world.overrun_buffers) for follows, each in overruns]

    def forward(self, tokens, factor=1):
        """The residual and its like, then gate and up, then their product."""
        each = 2 * tokens * self.world.forward_factor * factor
        width = self.model["intermediate_size"] / self.flags.tensor_parallel
        return [
            ("layer", each * size, count)
            for size, count in ((4 * self.model["hidden_size"], 4), (2 * width, 1), (width, 1))
        ]

    def sampler(self, factor=1):
        copies = self.world.logits_copies * factor
        return [
            (
                "sequences",
                4 * copies * self.seqs * (1 + self.flags.drafts) * self.model["vocab_size"],
                math.ceil(copies),
            )
        ]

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
        buffers = self.overrun("warmup", self.batched, self.seqs, self.first_length) + self.sampler(world.warmup_factor)
        self.warmup = total(buffers)
        self.take("warmup", buffers)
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
        overrun = self.overrun("profile", self.batched, self.seqs, self.first_length)
        peaks = {
            "encoder": [("", self.encoder, 1)],
            "compile": [("", self.world.compile_gib * GIB * self.compiles, 1)],
            "forward": overrun + self.forward(self.batched),
            "sampler": self.sampler(),
        }
        for stage, buffers in peaks.items():
            self.take(stage, buffers)
            self.passed.append(stage)
        self.activation = max(map(total, peaks.values()))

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
        peak = max(self.activation, self.warmup)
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
        return min(self.step_seqs, self.block_count / self.blocks.for_request(tokens))

    def step_failure(self, tokens):
        """The OOM, if any, of a serving step over this many prompt tokens."""
        free = self.free - min(max(0, self.free), self.world.arrivals.get("serve", 0) * GIB)
        step = min(tokens, self.step_tokens)
        buffers = self.overrun("serving", step, self.step_seqs, tokens) if tokens > SHORTEST_BUSY_STEP else []
        # An extensible cache also caps PyTorch's allocator half a GiB short.
        allowed = free - (GIB / 2 if self.extensible else 0)
        if failure := refusal("serving", allowed, buffers + self.forward(step, self.world.serving_factor)):
            failure.beyond_cap, failure.step = free - max(0, allowed), (step, self.step_seqs if buffers else 1)
        return failure

    @property
    def leaves_compiled(self):
        return {self.flags.compile_key} if "compile" in self.passed and not self.flags.eager else set()

    @property
    def serves(self):
        """Whether it comes up and then survives a prompt of its full length."""
        return not self.failure and not self.step_failure(self.length - 1)


def replayed(world, model, launches, launch):
    """The last of these launches, which finds what the others have compiled."""
    compiled = {launches[0].compile_key} if world.compiled_before else set()
    for flags in launches[:-1]:
        compiled |= Start(world, model, flags, compiled=compiled).leaves_compiled
    return Start(world, model, launches[-1], launch, compiled=compiled)
