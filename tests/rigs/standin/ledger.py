"""What a start of vLLM does with a card's memory, in each sizing mode. Costs are those of the simulated GPU."""

from dataclasses import dataclass, field
from math import ceil

MIB, GIB = 2**20, 2**30


@dataclass
class World:
    version: str = "0.35.0"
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


def parameters(model):
    hidden, head = model["hidden_size"], model["head_dim"]
    attention = 2 * hidden * head * (model["num_attention_heads"] + model["num_key_value_heads"])
    experts = model.get("num_experts", 0)
    mlp = 3 * hidden * (experts * model["moe_intermediate_size"] if experts else model["intermediate_size"])
    tables = model["vocab_size"] * hidden * (1 if model["tie_word_embeddings"] else 2)
    return model["num_hidden_layers"] * (attention + mlp + experts * hidden + 2 * hidden), tables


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
    """Runs the ledger on construction. `failure` is None if the server would come up."""

    def __init__(self, world, model, flags):
        self.world, self.model, self.flags = world, model, flags
        self.total = world.gib * GIB
        self.foreign = world.neighbour_gib * GIB
        self.used = world.context_gib * GIB
        self.extensible = world.since(34) and not (flags.no_extensible or flags.cache_bytes or world.no_virtual_memory)
        self.utilization = flags.utilization or (1.0 if self.extensible else 0.92 if world.since(20) else 0.9)
        self.full_length = model["max_position_embeddings"]
        self.length = self.full_length if flags.length in (None, -1) else flags.length
        self.first_length = self.length
        large = world.gib >= 70
        self.batched = flags.batched or (8192 if large else 2048)
        self.seqs = flags.seqs or min(1024 if large else 256, self.batched if world.since(15) else 1024)
        largest = min(flags.capture or (min(512, 2 * self.seqs) if world.since(11) else 512), self.batched)
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]
        if flags.capture and world.since(34):
            prefill = grid(largest, lambda size: min(size, max(8, size / 4)))
            sizes = sorted(prefill | grid(min(largest, self.seqs), lambda size: 0.65 * size ** (2 / 3)))
        self.sizes = [] if flags.eager else [size for size in sizes if size <= largest]
        self.block = 64 if world.since(34) else 16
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
            left = max(0, self.free) % (size / pieces)
            raise Failed(stage, size / pieces, left)

    def forward(self, tokens):
        width = 3 * self.model["intermediate_size"] / self.flags.tensor_parallel + 4 * self.model["hidden_size"]
        return 2 * tokens * width * self.world.forward_factor

    @property
    def sampler(self):
        return 4 * self.world.logits_copies * self.seqs * self.model["vocab_size"]

    @property
    def block_bytes(self):
        heads = max(1, self.model["num_key_value_heads"] // self.flags.tensor_parallel)
        layers = self.model["num_hidden_layers"] // (2 if self.alternates else 1)
        return self.block * layers * 2 * heads * self.model["head_dim"] * (1 if self.flags.fp8 else 2)

    @property
    def alternates(self):
        return bool(self.model.get("sliding_window")) and self.world.since(9, 1)

    def blocks_for(self, length):
        blocks = ceil(length / self.block)
        if self.alternates:
            window = self.model["sliding_window"] - 1 + self.batched * (2 if self.world.since(26) else 1)
            blocks += ceil(min(length, window) / self.block) + 1
        return blocks

    def longest(self, cache):
        low, high, blocks = 0, self.full_length, cache // self.block_bytes - self.extensible
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.blocks_for(middle) <= blocks else (low, middle - 1)
        return low

    def check_cache(self, cache):
        self.cache = cache
        if cache <= 0 or (self.flags.length == -1 and not self.longest(cache)):
            raise Failed("kv_none")
        if self.flags.length == -1:
            self.length = min(self.length, self.longest(cache))
        elif self.length > self.longest(cache):
            raise Failed("kv_too_small")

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
        self.estimate = 0
        if world.since(20) and not (self.extensible or flags.cache_bytes):
            self.estimate = len(self.sizes) * self.graph_bytes * world.graph_estimate_ratio
        charged = self.consumed if world.since(9, 1) else self.total - self.free
        self.available = flags.cache_bytes or requested - charged - self.activation - self.estimate
        self.passed.append("profiled")
        self.check_cache(self.available)
        self.tentative_length = self.length
        self.passed.append("planned")
        self.arrive("kv")
        if not self.extensible:
            self.need("kv_alloc", self.cache, 1 if world.since(34) else self.model["num_hidden_layers"])
            self.used += self.cache
        self.capture()
        self.need("warmup", self.sampler * world.warmup_factor)
        if self.extensible:
            self.extend(requested)
        self.passed.append("ready")

    def load(self):
        in_layers, tables = parameters(self.model)
        layer_bytes = in_layers * (0.52 if "quantization_config" in self.model else 2) / self.flags.tensor_parallel
        self.weights = max(0, layer_bytes - self.flags.offload_gib * GIB) + 2 * tables / self.flags.tensor_parallel
        self.passed.append("loading")
        self.need("weights", self.weights, 200)
        self.used += self.weights
        self.passed.append("loaded")

    def profile(self):
        self.arrive("profile")
        self.used += self.world.non_torch_gib * GIB
        self.consumed = self.weights + self.world.non_torch_gib * GIB
        compiling = 0 if self.flags.eager else self.world.compile_gib * GIB
        for stage, size in (("forward", self.forward(self.batched)), ("compile", compiling), ("sampler", self.sampler)):
            self.need(stage, size + 1)
        self.activation = max(self.forward(self.batched), self.sampler, compiling)

    def capture(self):
        self.arrive("capture")
        self.captured = min(len(self.sizes), int(max(0, self.free) // self.graph_bytes))
        self.used += self.captured * self.graph_bytes
        if self.captured < len(self.sizes):
            raise Failed("capture", self.graph_bytes, self.free)
        self.passed.append("captured")

    def extend(self, requested):
        # Warm-up, unlike the profile run, is over before compiling can add to its peak.
        peak = max(self.forward(self.batched), self.sampler * self.world.warmup_factor)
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
        return self.cache // self.block_bytes / self.blocks_for(self.length)

    def step_failure(self, tokens):
        """The OOM, if any, of a serving step over this many prompt tokens."""
        free = self.free - min(max(0, self.free), self.world.arrivals.get("serve", 0) * GIB)
        size = self.forward(min(tokens, self.batched)) * self.world.serving_factor
        # An extensible cache also caps PyTorch's allocator half a GiB short.
        return Failed("serving", size, free) if size > free - (GIB / 2 if self.extensible else 0) else None

    @property
    def serves(self):
        """Whether it comes up and then survives a prompt of its full length."""
        return not self.failure and not self.step_failure(self.length - 1)
