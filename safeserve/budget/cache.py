"""How vLLM's KV cache is laid out, and so what a request needs and how many fit.

Layers of one kind form groups of equal size that share a pool of blocks. A request takes blocks from every group.
"""

from bisect import bisect_right
from dataclasses import dataclass

from safeserve.budget.setup import Setup
from safeserve.budget.shape import Layer, Shape
from safeserve.budget.weights import activation_dtype_bytes
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Feature, Release
from safeserve.units import ceil_div


@dataclass(frozen=True)
class CacheLayout:
    block_tokens: int
    block_bytes: int
    full_groups: int
    sliding_groups: int
    window_tokens: int  # the window and the tokens in flight
    state_blocks: int  # for each request, whatever its length
    context_parallel: int

    def request_blocks(self, length: int) -> int:
        full = ceil_div(ceil_div(length, self.context_parallel), self.block_tokens)
        sliding = ceil_div(min(length, self.window_tokens), self.block_tokens) + 1
        return self.full_groups * full + self.sliding_groups * sliding + self.state_blocks

    def request_bytes(self, length: int) -> int:
        return self.request_blocks(length) * self.block_bytes

    def concurrency(self, cache_bytes: float, length: int) -> float:
        return max(0, cache_bytes // self.block_bytes) / self.request_blocks(length)

    def longest(self, cache_bytes: float, most: int, requests: int = 1) -> int:
        """The longest context, up to `most`, at which `requests` fit; zero if none does. One block is reserved."""
        blocks = (cache_bytes // self.block_bytes - 1) // requests
        return bisect_right(range(1, most + 1), blocks, key=self.request_blocks)


def _token_bytes(setup: Setup, knobs: Knobs, shape: Shape) -> int:
    """For one token in one attention layer on one GPU."""
    dtype = knobs.kv_cache_dtype or ("fp8" if shape.fp8_cache else "")
    element = 1 if "8" in dtype else 0.5625 if "fp4" in dtype else activation_dtype_bytes(setup)
    # MLA's latent is not split. Beyond one KV head for each rank, heads are copied and nothing more is saved.
    elements = shape.latent or 2 * shape.head_dim * max(1, shape.kv_heads // knobs.tensor_parallel)
    return max(1, int(elements * element))


def _group_size(counts: list[int], release: Release) -> int:
    padded = 1.5 if release.has(Feature.WIDER_PADDING) else 1.25 if release.has(Feature.PADDED_GROUPS) else 1
    return max(counts) if max(counts) < min(counts) * padded else min(counts)


def layout(setup: Setup, knobs: Knobs) -> CacheLayout:
    shape, options, release = setup.shape, setup.options, setup.release
    full, sliding, state = (shape.count(kind) for kind in (Layer.FULL, Layer.SLIDING, Layer.STATE))
    draft = setup.model.draft.shape if setup.model and setup.model.draft else None
    if options.speculative_tokens and not draft:
        full += shape.draft_layers
    if not options.sliding_window or (full and not (options.hybrid_cache and release.has(Feature.HYBRID_CACHE))):
        full, sliding = full + sliding, 0
    group = _group_size([count for count in (full, sliding, state) if count] or [1], release)

    token_bytes = _token_bytes(setup, knobs, shape)
    block = options.block_size or (64 if release.has(Feature.EXTENSIBLE_CACHE) else 16)
    page = block * token_bytes
    if state:
        element = activation_dtype_bytes(setup)
        wide = options.state_dtype == "float32" or (options.state_dtype in (None, "auto") and shape.state_in_float32)
        page = (shape.conv_state * element + shape.recurrent_state * (4 if wide else element)) // knobs.tensor_parallel
        if full or sliding:  # Attention pages grow until they hold a state, and states are padded to match.
            block *= max(1, ceil_div(page, block * token_bytes))
            page = block * token_bytes
    block_bytes = page * ceil_div(group, options.pipeline_parallel)
    if draft:
        block_bytes += block * len(draft.layers) * _token_bytes(setup, knobs, draft) // max(1, ceil_div(full, group))

    caching = release.has(Feature.HYBRID_PREFIX_CACHING) if options.prefix_caching is None else options.prefix_caching
    batches = 1
    if release.has(Feature.IN_FLIGHT_BATCHES):
        batches = options.pipeline_parallel + (options.async_scheduling is not False)
    return CacheLayout(
        block_tokens=block,
        block_bytes=max(1, block_bytes),
        full_groups=ceil_div(full, group) if full or sliding or state else 1,
        sliding_groups=ceil_div(sliding, group),
        window_tokens=(shape.window or 1) - 1 + batches * setup.limits(knobs).batched_tokens,
        state_blocks=ceil_div(state, group) * (1 + caching + options.speculative_tokens),
        context_parallel=options.context_parallel,
    )
