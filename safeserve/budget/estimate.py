"""vLLM's memory budget for one GPU: what everything else takes, and the KV cache as the remainder."""

from dataclasses import dataclass, replace

from safeserve.budget.cache import layout
from safeserve.budget.setup import Card, Model, Setup
from safeserve.budget.weights import activation_dtype_bytes, weight_bytes
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Feature, Sizing
from safeserve.units import GIB, MIB, ceil_div

# The CUDA context exists before vLLM takes its snapshot of free memory, so it lies outside the utilization.
CONTEXT_BYTES = 450 * MIB
# cuBLAS workspaces and kernels loaded on first use.
NON_TORCH_BYTES = 240 * MIB
# NCCL's buffers, for each rank. Over NVLink they can take 2 GiB.
COMMUNICATION_BYTES = 350 * MIB
# Inductor benchmarks kernels inside the profile run, unless the compile cache is warm.
COMPILE_BYTES = 900 * MIB
# A graph holds a few kernel launches for each layer.
GRAPH_BYTES_PER_LAYER = MIB // 4
# What vLLM leaves free beyond the transient peak when it sizes an extensible cache.
MARGIN_BYTES = GIB
# The most tokens that one image or video becomes, in models that keep its resolution.
MEDIA_TOKENS = 16384
# Starts of one command differ by about this much, mostly with the state of the compile cache.
VARIATION_BYTES = GIB
# The share of the computed weights that is certain. They were within 1.4% of real starts.
WEIGHTS_CERTAINTY = 0.97


@dataclass(frozen=True)
class Overhead:
    """What vLLM takes on one GPU besides the weights and the cache."""

    forward: float
    sampler: float
    encoder: float
    compile: float
    non_torch: float
    graphs: float

    @property
    def activation(self) -> float:
        """These run one after another, so the largest is the peak."""
        return max(self.forward, self.sampler, self.encoder, self.compile)


def overhead(setup: Setup, knobs: Knobs) -> Overhead:
    shape, limits, release = setup.shape, setup.limits(knobs), setup.release
    element, tensor = activation_dtype_bytes(setup), knobs.tensor_parallel
    # The peak of a layer: gate, up and their product, beside the residual, the input and the output.
    width = shape.active_experts * (3 * shape.expert_mlp / tensor + shape.hidden) or 3 * shape.mlp / tensor
    # Copies of the float32 logits that sampling holds at once: sorting for top-p takes the most.
    copies = 2.5 if release.has(Feature.NEW_RUNNER) else 3.85 if release.has(Feature.TRITON_SAMPLER) else 9.6
    encoder = 0.0
    if (tower := shape.vision) and not knobs.text_only:
        tokens = max(limits.batched_tokens, tower.fixed_tokens or MEDIA_TOKENS)
        encoder = tokens * tower.patches_per_token * element * (tower.mlp_width / tensor + 5 * tower.hidden)
    graphs = limits.graph_count * len(shape.layers) * GRAPH_BYTES_PER_LAYER / setup.options.pipeline_parallel
    compiles = not knobs.eager and setup.options.optimization_level > 0 and not setup.cpu
    return Overhead(
        forward=limits.batched_tokens * element * (width + 3 * shape.hidden),
        sampler=0 if setup.options.pooling else copies * limits.seqs * shape.vocab * 4,
        encoder=encoder,
        compile=COMPILE_BYTES if compiles else 0,
        non_torch=NON_TORCH_BYTES + (COMMUNICATION_BYTES if setup.ranks(knobs) > 1 else 0),
        graphs=graphs / 2 if knobs.graph_mode in ("PIECEWISE", "FULL_DECODE_ONLY") else graphs,
    )


def graphs_are_budgeted(setup: Setup, knobs: Knobs) -> bool:
    if setup.sizing(knobs) is Sizing.EXTENSIBLE:
        return True
    return setup.release.has(Feature.GRAPH_ESTIMATE) and setup.options.graph_estimate


def allowance(setup: Setup, knobs: Knobs, card: Card, activation: float, context: float = CONTEXT_BYTES) -> float:
    """The memory that vLLM shares out between the weights, its overhead and the cache."""
    requested = setup.limits(knobs).utilization * card.total_bytes
    if setup.sizing(knobs) is Sizing.EXTENSIBLE:
        return min(requested, card.free_bytes - context - max(MARGIN_BYTES, 0.75 * activation))
    if not setup.release.has(Feature.FREE_MEMORY_CHECK):
        return requested - context - card.neighbour_bytes  # These releases charge all that is in use to themselves.
    return requested


@dataclass(frozen=True)
class Budget:
    total_bytes: int
    weights_bytes: int
    activation_bytes: int
    non_torch_bytes: int
    cuda_graph_bytes: int
    kv_cache_bytes: int
    kv_cache_bytes_low: int
    kv_cache_bytes_high: int


def estimate(setup: Setup, knobs: Knobs) -> Budget | None:
    if not (setup.card and setup.model):
        return None
    costs, weights = overhead(setup, knobs), weight_bytes(setup, knobs, setup.model)
    graphs = costs.graphs if graphs_are_budgeted(setup, knobs) else 0
    cache = (
        allowance(setup, knobs, setup.card, costs.activation) - weights - costs.activation - costs.non_torch - graphs
    )
    doubt = weights * (0.25 if unmodelled(setup, knobs) else 0 if setup.model.checkpoint_bytes else 0.01)
    low = cache - VARIATION_BYTES - 0.1 * costs.activation - doubt
    low -= 3 * COMMUNICATION_BYTES if setup.ranks(knobs) > 1 else 0
    # At best nothing is compiled, a fused kernel samples, and graphs and libraries take little.
    leanest = max(costs.forward, costs.encoder, costs.sampler * 0.3)
    high = cache + max(costs.activation - leanest, 0.2 * leanest) + 0.7 * (graphs + costs.non_torch) + doubt
    if fixed := fixed_cache_bytes(setup, knobs):
        cache = low = high = fixed
    parts = (weights, costs.activation, costs.non_torch, costs.graphs, cache, low, high)
    return Budget(setup.card.total_bytes, *map(int, parts))


def fixed_cache_bytes(setup: Setup, knobs: Knobs) -> int | None:
    if blocks := setup.options.fixed_blocks:
        return blocks * layout(setup, knobs).block_bytes
    return knobs.kv_cache_bytes


def least_weight_bytes(setup: Setup, knobs: Knobs) -> float:
    """A bound that the weights on any one GPU do not go under; zero when any input to it is a guess."""
    if not setup.model or unmodelled(setup, knobs):
        return 0
    # A checkpoint may hold parts that vLLM leaves out, and a config may not show how small quantization made it.
    shape = replace(setup.shape, vision=None)
    checkpoints = (None, setup.model.checkpoint_bytes)
    bare = replace(setup, options=replace(setup.options, lora_slots=0, speculative_tokens=0))
    least = min(weight_bytes(bare, knobs, Model(shape, checkpoint)) for checkpoint in checkpoints)
    if setup.options.pipeline_parallel > 1:  # The tightest card may hold the stage with no embedding and fewest layers.
        least -= shape.vocab * shape.hidden * activation_dtype_bytes(setup) // knobs.tensor_parallel
    return max(0, least * _smallest_stage_share(setup) * WEIGHTS_CERTAINTY)


def _smallest_stage_share(setup: Setup) -> float:
    """The layers of the smallest pipeline stage, as a share of the largest's."""
    layers, stages = len(setup.shape.layers), setup.options.pipeline_parallel
    return max(1, layers // stages) / ceil_div(layers, stages)


def most_cache_bytes(setup: Setup, knobs: Knobs, card: Card) -> float:
    """The cache with the least possible overhead. What does not fit in this is certain to fail."""
    least = overhead(setup, knobs).forward / 2
    room = allowance(setup, knobs, card, 0, context=0) - least_weight_bytes(setup, knobs) - least
    return fixed_cache_bytes(setup, knobs) or (room / _smallest_stage_share(setup) if room > 0 else room)


def unmodelled(setup: Setup, knobs: Knobs) -> list[str]:
    """What makes the budget a guess."""
    reasons = [*setup.shape.unmodelled, *setup.options.unmodelled]
    if setup.options.quantization and not setup.shape.weight_bits:
        reasons.append(f"{setup.options.quantization} quantization at load time")
    if knobs.kv_cache_dtype not in (None, "fp8", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"):
        reasons.append(f"a {knobs.kv_cache_dtype} cache")
    if setup.model and setup.model.draft:
        reasons.append("what a draft model shares with its target")
    if setup.card and setup.card.mixed:
        reasons.append("cards of different sizes")
    if setup.options.pooling:
        reasons.append("pooling")
    return reasons
