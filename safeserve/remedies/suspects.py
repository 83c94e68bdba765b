"""What the evidence of one failure accuses: the site from the frames, then the failed size, then the last step."""

from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.estimate import estimate, graphs_are_budgeted, overhead
from safeserve.budget.setup import Setup
from safeserve.budget.weights import activation_dtype_bytes
from safeserve.diagnosis.sites import SITES, UNKNOWN_SITE, ScalesWith, Site, site_of
from safeserve.diagnosis.stages import SHORTAGES, Stage
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB, round_up

FLAG_FOR = {
    ScalesWith.TOKENS: "--max-num-batched-tokens",
    ScalesWith.SEQUENCES: "--max-num-seqs",
    ScalesWith.TRIAL_BLOCKS: "--max-num-seqs",
    ScalesWith.CONTEXT: "--max-model-len",
    ScalesWith.GRAPHS: "--max-cudagraph-capture-size",
    ScalesWith.LARGEST_GRAPH: "--max-cudagraph-capture-size",
    ScalesWith.COMPILING: "--enforce-eager",
    ScalesWith.MEDIA: "--limit-mm-per-prompt",
    ScalesWith.ADAPTERS: "--max-loras",
    ScalesWith.DRAFT_MODEL: "--speculative-config",
}
# No remedy sets a limit below these, so a step that was no larger says nothing against its limit.
FEWEST_TOKENS, FEWEST_REQUESTS = 256, 8
# Bytes for each logit: in 16 bits, in float32, the indices of a sort, and those with their values.
_LOGIT_BYTES = (2, 4, 8, 12)
# PyTorch rounds a large request up to this, and prints sizes to a hundredth of their unit.
_ALLOCATOR_STEP_BYTES, _PRINTED_ERROR_BYTES = 2 * MIB, GIB / 200
# Smaller sizes are the product of too many things to tell any from another.
_LEAST_TELLING_BYTES = 64 * MIB
# A peak is accused of a short cache if it takes more than this share of what the cache got, and of the largest peak.
_CROWDING_SHARE = 0.5
_STATES = Site("a block of state for each sequence", (ScalesWith.SEQUENCES,))
_NO_SITE = Site("")


def _known_sizes(setup: Setup, attempt: Attempt) -> Iterator[tuple[float, Site]]:
    """The buffers of a full step, as vLLM runs them while it starts."""
    shape, limits, element = setup.shape, setup.limits(attempt.settings), activation_dtype_bytes(setup.fixed_flags)
    for rows in (limits.seqs, limits.seqs * (1 + setup.fixed_flags.speculative_tokens)):
        yield from ((rows * shape.vocab * each, SITES["sampler"]) for each in _LOGIT_BYTES)
    ranks = attempt.settings.tensor_parallel
    for width in (shape.hidden, shape.mlp / ranks, 2 * shape.mlp / ranks):
        yield limits.batched_tokens * width * element, SITES["forward"]
    if not attempt.settings.eager:
        copy = Site("the compiler's copy of the embedding", (ScalesWith.COMPILING,))
        yield shape.vocab / ranks * shape.hidden * element, copy


def _by_size(setup: Setup, attempt: Attempt) -> Site | None:
    """The one buffer that has the size which was asked for."""
    tried = attempt.diagnosis.figures.get("tried_bytes", 0)
    if not setup.model or tried < _LEAST_TELLING_BYTES or attempt.diagnosis.stage is Stage.SERVING:
        return None
    error = _PRINTED_ERROR_BYTES if tried >= GIB else MIB
    sizes = ((round_up(int(size), _ALLOCATOR_STEP_BYTES), site) for size, site in _known_sizes(setup, attempt))
    matches = {site for size, site in sizes if abs(size - tried) <= error}
    return matches.pop() if len(matches) == 1 else None


def _short_cache(setup: Setup, attempt: Attempt) -> Site:
    costs, budget = overhead(setup, attempt.settings), estimate(setup, attempt.settings) if attempt.predicted else None
    cache = budget.kv_cache_bytes if budget else attempt.diagnosis.figures.get("available_kv_bytes", 0)
    graphs = costs.graphs if graphs_are_budgeted(setup, attempt.settings) else 0
    peaks = {ScalesWith.TOKENS: costs.forward, ScalesWith.SEQUENCES: costs.sampler, ScalesWith.GRAPHS: graphs}
    largest_first = sorted(peaks, key=lambda scales_with: -peaks[scales_with])
    crowding = [
        scales_with
        for scales_with in largest_first
        if peaks[scales_with] > _CROWDING_SHARE * max(cache, *peaks.values())
    ]
    if attempt.diagnosis.stage is Stage.KV_NONE:
        return Site("vLLM's largest step", tuple(crowding))
    return Site("the KV cache of one request", (ScalesWith.CONTEXT, *crowding))


def suspect_of(setup: Setup, attempt: Attempt) -> Site:
    """The allocation that failed, and what it follows. Some failures, such as a busy card, accuse nothing."""
    found = attempt.diagnosis
    if found.stage in SHORTAGES:
        return _short_cache(setup, attempt)
    if found.stage is Stage.STATE_BLOCKS:
        return _STATES
    if found.stage in (Stage.FREE_MEMORY, Stage.PROFILING_RACE, Stage.HOST_MEMORY, Stage.SHM):
        return _NO_SITE
    site = site_of(found) if found.stage.is_memory else _NO_SITE
    if site in (UNKNOWN_SITE, SITES["forward"], SITES["compile"]):
        site = _by_size(setup, attempt) or site
    was_small = {
        ScalesWith.TOKENS: 0 < found.figures.get("step_tokens", 0) <= FEWEST_TOKENS,
        ScalesWith.SEQUENCES: 0 < found.figures.get("step_requests", 0) <= FEWEST_REQUESTS,
    }
    return replace(
        site, scales_with=tuple(scales_with for scales_with in site.scales_with if not was_small.get(scales_with))
    )


def suspect_flag(setup: Setup, attempt: Attempt) -> str | None:
    return next((FLAG_FOR.get(scales_with) for scales_with in suspect_of(setup, attempt).scales_with), None)


def is_same_allocation(one: Attempt, other: Attempt) -> bool:
    """Whether both failed at one site and at one size."""
    first, second = ((it.stage, site_of(it), it.figures.get("tried_bytes")) for it in (one.diagnosis, other.diagnosis))
    return first == second and bool(first[-1]) and first[1] is not UNKNOWN_SITE
