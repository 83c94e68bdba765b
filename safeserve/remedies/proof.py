"""Failures that are certain before any launch. Only these may change or refuse the user's command."""

from safeserve.budget.cache import cache_layout, most_seqs
from safeserve.budget.estimate import least_weight_bytes, most_cache_bytes, unmodelled
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import Diagnosis, Stage
from safeserve.engine.vllm_settings import AUTO, VllmSettings

CERTAIN_FAILURES = {
    Stage.FREE_MEMORY: "asks for more GPU memory than is free",
    Stage.WEIGHTS: "cannot fit the weights",
    Stage.KV_NONE: "would leave no memory for the KV cache",
    Stage.KV_TOO_SMALL: "would leave too small a KV cache for its context",
    Stage.STATE_BLOCKS: "would leave fewer Mamba state blocks than --max-num-seqs",
    Stage.KV_ALLOC: "asks for a larger KV cache than fits beside the weights",
}


def certain_failure(
    setup: Setup, settings: VllmSettings, policy: Policy, length: int | None = None
) -> Diagnosis | None:
    """How these settings fail even with the least possible overhead."""
    card, limits = setup.card, setup.limits(settings)
    if not card:
        return None
    weights, requested = least_weight_bytes(setup, settings), limits.utilization * card.total_bytes
    if weights > card.free_bytes:
        return Diagnosis(Stage.WEIGHTS, {"tried_bytes": weights, "free_bytes": card.free_bytes})
    if setup.checks_free_memory(settings) and requested > card.free_bytes:
        return Diagnosis(Stage.FREE_MEMORY)
    if not weights or unmodelled(setup, settings):
        return None
    cache = most_cache_bytes(setup, settings, card)
    if settings.kv_cache_bytes and weights + cache > card.free_bytes:
        return Diagnosis(Stage.KV_ALLOC, {"tried_bytes": cache, "free_bytes": card.free_bytes - weights})
    length = length or (1 if settings.max_model_len == AUTO else limits.length)
    if cache <= 0:
        return Diagnosis(Stage.KV_NONE)
    if length and cache_layout(setup, settings).workload_bytes(length, policy.workload(setup)) > cache:
        return Diagnosis(Stage.KV_TOO_SMALL)
    blocks = most_seqs(setup, settings, most_cache_bytes(setup, settings, card, before_shrinking=True))
    if blocks is not None and limits.seqs > blocks:
        return Diagnosis(Stage.STATE_BLOCKS)
    return None
