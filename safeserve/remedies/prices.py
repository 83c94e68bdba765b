"""What the search gives up first. The unit of a price is one halving of speed.

Losses of speed come from `budget/speed.py`. The rest is placed among them by judgement, which its comment gives.
"""

import math

from safeserve.budget.setup import Limits, Setup
from safeserve.budget.speed import (
    DENSE,
    EXPERTS,
    HYBRID,
    graph_slowdown,
    graphs_cover_decoding,
    prompt_slowdown,
    request_slowdown,
    speed_class_of,
)
from safeserve.engine.vllm_settings import VllmSettings

# Below these a long prompt's first token also comes several times later, which throughput does not show.
_TOKEN_FLOORS, _BELOW_THE_TOKEN_FLOOR = {DENSE: 512, EXPERTS: 2048, HYBRID: 2048}, 1.5
# Without its graph every answer also comes more slowly, even on an idle server, which fewer sequences would not cause.
_DECODING_WITHOUT_GRAPHS = 1
# With 35 GB of weights offloaded, 0.05 of the speed was left (vllm#57771). Less was not measured, so it starts there,
# and the price doubles with this many GiB.
_OFFLOAD, _OFFLOAD_DOUBLING_GIB = 4.3, 8
# The cache decides how many requests of this many tokens run at once. Short requests, this share of the traffic, are
# limited by the sequences alone.
REQUEST_TOKENS, _SHORT_REQUEST_SHARE = 2000, 0.5
# A cache that holds all of those still limits the long ones, and keeps prefixes.
_CACHE_HALVING = 0.7

# These change what the server can do, or takes. Each needs a permission, and comes after the usual cuts in speed.
_TEXT_ONLY, _GPU_DOUBLING, _FP8_CACHE, _NO_SPECULATION = 3.25, 3, 2, 1.75
_SMALLER_IMAGES, _LARGEST_SMALLER_PIXELS, _PIXEL_HALVING = 1, 2048**2, 0.125
_FEWER_EXTRAS = 0.75  # one image in a prompt, and each halving of the LoRA slots or of the draft tokens
# Both give up some of the room that vLLM keeps for the unforeseen.
_NO_EXTENSIBLE_CACHE, HIGHER_UTILIZATION = 0.5, 0.35

# Cutting a context at all, and each halving of it. A typed one is dearer than eager mode with a few sequences, and one
# that clients have been given is dearer than everything. A model's own limit is rarely all needed.
_PROMISED_CONTEXT, _TYPED_CONTEXT, _UNTYPED_CONTEXT, _UNWANTED_CONTEXT = (11, 1), (6.5, 1), (0, 0.55), (0, 0.1)

# Every setting that differs from the user's has to be explained in a review, and more so if they typed it.
CHANGE, TYPED_CHANGE = 0.1, 0.2
# Moving a setting that no evidence accuses. It is worth that only once the accused ones have little chance left.
UNACCUSED = 1
# Each halving of a limit, so that none falls further than it must, even where that costs no speed.
_LIMIT_HALVING = 0.08
# A launch takes 40 to 70 s at best, and as long again if it must compile (vllm#40323).
LAUNCH = 0.25
# One that fails, or that is ended for a better one, has mostly compiled too.
WASTED_LAUNCH = 2 * LAUNCH


def settings_price(setup: Setup, settings: VllmSettings, limits: Limits) -> float:
    """Of all but the cache and the context. Only the difference between two settings means anything."""
    kind = speed_class_of(setup)
    price = prompt_slowdown(kind, limits) + graph_slowdown(setup, kind, settings, limits)
    price += _SHORT_REQUEST_SHARE * request_slowdown(kind, limits.step_seqs)
    price += _BELOW_THE_TOKEN_FLOOR * (limits.step_tokens < _TOKEN_FLOORS[kind])
    price += _DECODING_WITHOUT_GRAPHS * (not graphs_cover_decoding(setup, limits))
    price -= _LIMIT_HALVING * math.log2(limits.step_tokens * limits.step_seqs * (limits.capture_size or 1))
    if settings.cpu_offload_gb:
        price += _OFFLOAD * (1 + settings.cpu_offload_gb / _OFFLOAD_DOUBLING_GIB)
    if settings.max_pixels:
        price += _SMALLER_IMAGES + _PIXEL_HALVING * math.log2(_LARGEST_SMALLER_PIXELS / settings.max_pixels)
    price += _TEXT_ONLY * settings.text_only + _GPU_DOUBLING * math.log2(settings.tensor_parallel)
    price += _FP8_CACHE * bool(settings.kv_cache_dtype) + _NO_SPECULATION * (settings.speculation is False)
    price += _FEWER_EXTRAS * (
        (settings.media_limit == 1) - math.log2((settings.max_loras or 1) * (settings.draft_tokens or 1))
    )
    return price + _NO_EXTENSIBLE_CACHE * (settings.extensible_cache is False)


def capacity_price(setup: Setup, limits: Limits, cache_requests: float) -> float:
    """Of a cache that holds this many requests of `REQUEST_TOKENS`. Again only differences mean anything."""
    at_once = request_slowdown(speed_class_of(setup), min(cache_requests, limits.step_seqs))
    return (1 - _SHORT_REQUEST_SHARE) * at_once - _CACHE_HALVING * math.log2(cache_requests)


def context_price(wanted: int, length: int, *, typed: bool, promised: bool, prefer: str | None) -> float:
    """`prefer` is the value of --safe-prefer."""
    usual = _TYPED_CONTEXT if typed or prefer == "context" else _UNTYPED_CONTEXT
    at_all, halving = _PROMISED_CONTEXT if promised else _UNWANTED_CONTEXT if prefer == "speed" else usual
    return at_all + halving * math.log2(wanted / length) if length < wanted else 0


def wasted_launch_price(failures: int) -> float:
    """It soon outweighs any setting, so that the last attempts go to what is sure to work, not to another gamble."""
    return WASTED_LAUNCH * math.factorial(failures)
