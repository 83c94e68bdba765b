"""What everything costs: the only statement of what is given up first. The unit is one halving of speed.

Speeds are what others measured on real GPUs, as a share of the speed before the change. Many are single runs, so they
rank remedies, and no message quotes them. What is not a loss of speed is placed among them by judgement, which its
comment gives.
"""

import math
from bisect import bisect
from collections.abc import Mapping
from enum import Enum
from statistics import fmean

from safeserve.budget.parts import State
from safeserve.budget.setup import USUAL_CAPTURE_TOKENS, Limits, Setup
from safeserve.budget.step_time import decode_step_seconds
from safeserve.engine.vllm_settings import VllmSettings


class SpeedClass(Enum):
    DENSE, EXPERTS, HYBRID = range(3)


DENSE, EXPERTS, HYBRID = SpeedClass
Curves = Mapping[SpeedClass, Mapping[int, float]]

# Throughput by the requests that run at once, against 256: the ML.ENERGY leaderboard, seven models on H100s. The MoE
# lost most and the hybrid least. Both ends are extrapolated.
_SPEED_BY_REQUESTS: Curves = {
    DENSE: {1: 0.02, 8: 0.14, 32: 0.38, 64: 0.56, 128: 0.74, 256: 1, 1024: 1.2},
    EXPERTS: {1: 0.015, 8: 0.10, 32: 0.28, 64: 0.46, 128: 0.64, 256: 1, 1024: 1.3},
    HYBRID: {1: 0.025, 8: 0.18, 32: 0.48, 64: 0.67, 128: 0.84, 256: 1, 1024: 1.1},
}
# Reading prompts, by the tokens in a step. 2,048: GPUStack's lab. Dense: Sarathi-Serve, section 5.4.1, and
# aiconfigurator's kernel tables. An MoE reads nearly all its experts for 256 tokens: bjk110/spark_vllm_docker. No
# hybrid was measured, and most large ones have experts.
_SPEED_BY_TOKENS: Curves = {
    DENSE: {256: 0.7, 512: 0.83, 2048: 0.97, 8192: 1},
    EXPERTS: {256: 0.52, 512: 0.65, 2048: 0.97, 8192: 1},
    HYBRID: {256: 0.52, 512: 0.65, 2048: 0.97, 8192: 1},
}
# Below these a long prompt's first token also comes several times later, which throughput does not show.
_TOKEN_FLOORS, _BELOW_THE_TOKEN_FLOOR = {DENSE: 512, EXPERTS: 2048, HYBRID: 2048}, 1.5
# Without a CUDA graph a step takes at least as long as the host needs to launch its kernels, so a GPU loses more the
# faster it would have been. These are a quick, a usual and a slow host's seconds for a layer, and the price is their
# mean. Dense: the quick one from vllm-omni#7960, and the slow one from Qwen3-8B on an H200, where a token took 47 ms
# in place of 5.2. Others: vllm#46329 and 1CatAI/1Cat-vLLM#89.
_LAUNCH_SECONDS = {DENSE: (25e-5, 6e-4, 13e-4), EXPERTS: (65e-5, 14e-4, 3e-3), HYBRID: (65e-5, 14e-4, 3e-3)}
# Even the slowest GPU loses the kernels that compiling would have fused (0.95 on an A100).
_MOST_SPEED_WITHOUT_GRAPHS = 0.95
# Where the GPU or the model is not known. Dense 7B to 8B have kept 0.11 to 0.99, and others 0.25 to 0.52.
_USUAL_SPEED_WITHOUT_GRAPHS = {DENSE: 0.5, EXPERTS: 0.25, HYBRID: 0.25}
# Piecewise graphs only. Dense: vllm#20059. A 30B MoE on an H100: vllm#25444.
_SPEED_PIECEWISE = {DENSE: 0.87, EXPERTS: 0.68, HYBRID: 0.68}
# A batch above the largest graph runs as without graphs, but keeps its compiled kernels, and small batches keep theirs.
_UNCOVERED_SHARE = 0.75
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


def speed_class_of(setup: Setup) -> SpeedClass:
    """A model that is not known is priced as the kind that loses most."""
    if not setup.model or setup.shape.active_experts:
        return EXPERTS
    return HYBRID if any(isinstance(cache, State) for cache, _ in setup.shape.caches) else DENSE


def _slowdown(speeds: Mapping[int, float], count: float) -> float:
    """Between two measurements, each halving of the count is taken to cost the same."""
    counts = list(speeds)
    count = min(max(count, counts[0]), counts[-1])
    above = min(bisect(counts, count), len(counts) - 1)
    low, high = counts[above - 1], counts[above]
    along = math.log(count / low) / math.log(high / low)
    return -(1 - along) * math.log2(speeds[low]) - along * math.log2(speeds[high])


def prompt_slowdown(kind: SpeedClass, limits: Limits) -> float:
    return _slowdown(_SPEED_BY_TOKENS[kind], limits.step_tokens)


def _slowdown_without_graphs(setup: Setup, kind: SpeedClass, settings: VllmSettings) -> float:
    if not (step := decode_step_seconds(setup, settings)):
        return -math.log2(_USUAL_SPEED_WITHOUT_GRAPHS[kind])
    speeds = (step / (max(1, setup.shape.mixing_layers) * seconds) for seconds in _LAUNCH_SECONDS[kind])
    return -fmean(math.log2(min(_MOST_SPEED_WITHOUT_GRAPHS, speed)) for speed in speeds)


def graph_slowdown(setup: Setup, kind: SpeedClass, settings: VllmSettings, limits: Limits) -> float:
    if not limits.capture_size:
        return _slowdown_without_graphs(setup, kind, settings)
    if not graphs_cover_decoding(setup, limits):
        return _UNCOVERED_SHARE * _slowdown_without_graphs(setup, kind, settings)
    if settings.graph_mode != "PIECEWISE":
        return 0
    return min(-math.log2(_SPEED_PIECEWISE[kind]), _UNCOVERED_SHARE * _slowdown_without_graphs(setup, kind, settings))


def graphs_cover_decoding(setup: Setup, limits: Limits) -> bool:
    """Whether every batch that can run has a graph, up to the size at which vLLM itself stops making them."""
    return limits.capture_size >= min(
        limits.step_seqs * (1 + setup.fixed_flags.speculative_tokens), USUAL_CAPTURE_TOKENS
    )


def settings_price(setup: Setup, settings: VllmSettings, limits: Limits) -> float:
    """Of all but the cache and the context. Only the difference between two settings means anything."""
    kind = speed_class_of(setup)
    price = prompt_slowdown(kind, limits) + graph_slowdown(setup, kind, settings, limits)
    price += _SHORT_REQUEST_SHARE * _slowdown(_SPEED_BY_REQUESTS[kind], limits.step_seqs)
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
    at_once = _slowdown(_SPEED_BY_REQUESTS[speed_class_of(setup)], min(cache_requests, limits.step_seqs))
    return (1 - _SHORT_REQUEST_SHARE) * at_once - _CACHE_HALVING * math.log2(cache_requests)


def context_price(wanted: int, length: int, *, typed: bool, promised: bool, prefer: str | None) -> float:
    """`prefer` is the value of --safe-prefer."""
    usual = _TYPED_CONTEXT if typed or prefer == "context" else _UNTYPED_CONTEXT
    at_all, halving = _PROMISED_CONTEXT if promised else _UNWANTED_CONTEXT if prefer == "speed" else usual
    return at_all + halving * math.log2(wanted / length) if length < wanted else 0


def wasted_launch_price(failures: int) -> float:
    """It soon outweighs any setting, so that the last attempts go to what is sure to work, not to another gamble."""
    return WASTED_LAUNCH * math.factorial(failures)
