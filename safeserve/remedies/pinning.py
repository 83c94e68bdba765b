"""From settings that held under load to settings that mean the same on every start."""

import math
from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import OVERRUNS
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Feature
from safeserve.remedies.beliefs import Beliefs
from safeserve.remedies.types import Attempt, Policy
from safeserve.units import MIB, size

# Of the cache that existed. A pinned cache is taken before graph capture and without vLLM's own margin.
SLACK_SHARE = 0.03
MOST_SLACK_BYTES = 1024 * MIB
_WORTH_A_LAUNCH = 0.05


def pin(
    setup: Setup, policy: Policy, history: Sequence[Attempt], cache: int | None, length: int | None, keep_length: bool
) -> tuple[Knobs, dict[str, str]]:
    """`history` ends with the attempt that held. Returns the pinned knobs, and why each has its value."""
    beliefs, knobs = Beliefs(setup, history), history[-1].knobs
    setup, requests = beliefs.setup, policy.concurrency or 1
    limits = setup.limits(knobs)
    values: dict[str, tuple[float | None, str]] = {
        "max_model_len": (length, "the context that was served"),
        "utilization": (limits.utilization, "as in the run that was stressed"),
        "max_num_seqs": (limits.seqs, "vLLM's default differs between cards"),
        "max_num_batched_tokens": (limits.batched_tokens, "vLLM's default differs between cards"),
        "max_capture_size": (limits.capture_size or None, "the largest batch that has a CUDA graph"),
    }
    if setup.options.chunked_prefill is False:
        del values["max_num_batched_tokens"]  # It follows the context.
    pinnable = setup.release.has(Feature.KV_CACHE_BYTES) and not setup.options.fixed_blocks
    if cache and length and pinnable and not policy.locks("kv_cache_bytes"):
        pinned = knobs.kv_cache_bytes or (cache - min(int(SLACK_SHARE * cache), MOST_SLACK_BYTES)) // MIB * MIB
        fits = beliefs.longest(knobs, pinned, length, requests)
        if fits < length and not knobs.kv_cache_bytes:
            if keep_length or policy.locks("max_model_len") or fits < policy.min_len:
                # The log rounds the cache to 0.01 GiB, so what the context needs may be a little above it.
                pinned = math.ceil(beliefs.need(knobs, length, requests) / MIB) * MIB
            else:
                values["max_model_len"] = (fits // 64 * 64, "the longest that the pinned cache holds")
        slack = size(max(0, cache - pinned))
        values["kv_cache_bytes"] = (pinned, f"the {size(cache)} that really existed, less {slack} of slack")
        # vLLM still checks that this share is free, though it no longer sizes anything.
        share = (beliefs.weights(knobs) + pinned) / beliefs.card.total_bytes if setup.card else 0.1
        utilization = max(0.01, math.floor(min(share, limits.utilization) * 100) / 100)
        values["utilization"] = (utilization, "only for vLLM's check of free memory at startup; it sizes nothing")
    typed_graphs = {"max_capture_size"} if knobs.max_capture_size else set()
    usable = {k: v for k, v in values.items() if v[0] and not policy.locks(k) and k not in typed_graphs}
    if length and "max_model_len" not in usable:  # Writing out a locked default changes nothing.
        usable["max_model_len"] = (length, "the context that was served")
    changes = {knob: value for knob, (value, _) in usable.items()}
    return replace(knobs, **changes), {knob: why for knob, (_, why) in usable.items()}  # type: ignore[arg-type]


def win_back(setup: Setup, history: Sequence[Attempt], held: Knobs) -> Knobs | None:
    """Settings halfway to the nearest ones that failed under load, if a remedy may have overshot by enough."""
    beliefs = Beliefs(setup, history)
    now = beliefs.setup.limits(held)
    failed = [attempt.knobs for attempt in history if attempt.diagnosis.stage in OVERRUNS and not attempt.predicted]
    if not failed:
        return None
    nearest = beliefs.setup.limits(failed[-1])
    bolder = held
    if nearest.batched_tokens >= 4 * now.batched_tokens:
        bolder = replace(bolder, max_num_batched_tokens=2 * now.batched_tokens)
    elif nearest.seqs >= 4 * now.seqs and 2 * now.seqs <= now.batched_tokens:
        bolder = replace(bolder, max_num_seqs=2 * now.seqs)
    elif not held.kv_cache_bytes and (cache := beliefs.cache(held)):
        gain = (beliefs.allowance(failed[-1]) - beliefs.allowance(held)) / 2
        if gain > _WORTH_A_LAUNCH * cache:
            bolder = replace(bolder, utilization=round(now.utilization + gain / beliefs.card.total_bytes, 3))
    return bolder if all(bolder != attempt.knobs for attempt in history) and bolder != held else None
