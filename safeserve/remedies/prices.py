"""What the search gives up first. The unit of a price is one halving of speed.

Losses of speed come from `budget/speed.py`. The rest is placed among them by judgement, which its comment gives.
"""

import math
from collections.abc import Sequence

from safeserve.budget.quantization import PLAIN_BITS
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
from safeserve.budget.support import online_format
from safeserve.diagnosis.sites import ScalesWith
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.prediction import GpuMemoryUse, memory_use, predict
from safeserve.remedies.problem import Problem
from safeserve.remedies.setting_table import SettingRow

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
_WEIGHT_HALVING = 2.5  # of the bits in a weight
_SMALLER_IMAGES, _LARGEST_SMALLER_PIXELS, _PIXEL_HALVING = 1, 2048**2, 0.125
_FEWER_EXTRAS = 0.75  # one image in a prompt, and each halving of the LoRA slots or of the draft tokens
# Both give up some of the room that vLLM keeps for the unforeseen.
_NO_EXTENSIBLE_CACHE, HIGHER_UTILIZATION = 0.5, 0.35

# Cutting a context at all, and each halving of it. A typed one is dearer than eager mode with a few sequences, and one
# that clients have been given is dearer than everything. A model's own limit is rarely all needed.
_PROMISED_CONTEXT, _TYPED_CONTEXT, _UNTYPED_CONTEXT, _UNWANTED_CONTEXT = (11, 1), (6.5, 1), (0, 0.55), (0, 0.1)

# Every setting that differs from the user's has to be explained in a review, and more so if they typed it.
CHANGE, TYPED_CHANGE = 0.1, 0.2
# A flag that the traceback does not point to is priced as half the speed.
UNLIKELY = 1
# Each halving of a limit, so that none falls further than it must, even where that costs no speed.
_LIMIT_HALVING, _SPARE_LIMIT_HALVING = 0.08, 0.002  # The second is for what a stated workload has no use for.
# A launch takes 40 to 70 s at best, and as long again if it must compile (vllm#40323).
LAUNCH = 0.25
# One that fails has mostly compiled too.
WASTED_LAUNCH = 2 * LAUNCH


def settings_price(setup: Setup, settings: VllmSettings, limits: Limits, most_requests: float = math.inf) -> float:
    """Of all but the cache and the context. Only the difference between two settings means anything.

    Sequences beyond the `most_requests` of a stated workload are worth nothing.
    """
    kind = speed_class_of(setup)
    price = prompt_slowdown(kind, limits) + graph_slowdown(setup, kind, settings, limits)
    price += _SHORT_REQUEST_SHARE * request_slowdown(kind, min(limits.step_seqs, most_requests))
    price += _BELOW_THE_TOKEN_FLOOR * (limits.step_tokens < _TOKEN_FLOORS[kind])
    price += _DECODING_WITHOUT_GRAPHS * (not graphs_cover_decoding(setup, limits))
    for_requests = _LIMIT_HALVING if most_requests == math.inf else _SPARE_LIMIT_HALVING
    price -= _LIMIT_HALVING * math.log2(limits.step_tokens)
    price -= for_requests * math.log2(limits.step_seqs * (limits.capture_size or 1))
    if settings.cpu_offload_gb:
        price += _OFFLOAD * (1 + settings.cpu_offload_gb / _OFFLOAD_DOUBLING_GIB)
    if online := online_format(setup, settings.quantization):
        price += _WEIGHT_HALVING * math.log2(PLAIN_BITS / online.bits)
    if settings.max_pixels:
        price += _SMALLER_IMAGES + _PIXEL_HALVING * math.log2(_LARGEST_SMALLER_PIXELS / settings.max_pixels)
    price += _TEXT_ONLY * settings.text_only + _GPU_DOUBLING * math.log2(settings.tensor_parallel)
    price += _FP8_CACHE * bool(settings.kv_cache_dtype) + _NO_SPECULATION * (settings.speculation is False)
    price += _FEWER_EXTRAS * (
        (settings.media_limit == 1) - math.log2((settings.max_loras or 1) * (settings.draft_tokens or 1))
    )
    return price + _NO_EXTENSIBLE_CACHE * (settings.extensible_cache is False)


def wasted_launch_price(failures: int) -> float:
    """It soon outweighs any setting, so that the last attempts go to what is sure to work, not to another gamble."""
    return WASTED_LAUNCH * math.factorial(failures)


class PriceTag:
    """What a candidate gives up, against the first launch of one problem."""

    def __init__(self, problem: Problem, unchanged: VllmSettings) -> None:
        self._problem, self._unchanged, calibrated = problem, unchanged, problem.calibrated
        use = memory_use(calibrated, unchanged)
        self._most_requests = problem.workload.requests if problem.policy.concurrency else math.inf
        self._unchanged_price = settings_price(problem.setup, unchanged, use.limits, self._most_requests)
        # A failure is no occasion to improve the cache, so only as much counts as the command had. The context has a
        # price of its own.
        needed = use.request_bytes(problem.least_length, problem.workload)
        self._expected_bytes = max(predict(calibrated, unchanged, use).cache_bytes, needed)
        self._expected_price = self._of_cache(use, self._expected_bytes)
        self._expected_requests = self._expected_bytes / self._request_bytes(use)

    def is_likely_cause(self, row: SettingRow) -> bool:
        return not self._problem.likely_causes.isdisjoint(row.shrinks)

    def of_settings(self, settings: VllmSettings, limits: Limits, changed: Sequence[SettingRow]) -> float:
        """All but the headroom and the context."""
        price = max(
            0, settings_price(self._problem.setup, settings, limits, self._most_requests) - self._unchanged_price
        )
        for row in (row for row in changed if row.name != "max_model_len"):
            is_typed = getattr(self._problem.permitted, row.name) != getattr(VllmSettings, row.name)
            price += TYPED_CHANGE if is_typed and not row.permission else CHANGE
            # Whatever makes the weights smaller makes room for everything.
            makes_room = not row.shrinks or ScalesWith.WEIGHTS in row.shrinks
            is_spare = row.name == "max_num_seqs" and self._problem.policy.concurrency
            price += 0 if makes_room or is_spare or self.is_likely_cause(row) else UNLIKELY
        return price

    def of_headroom(self, settings: VllmSettings, use: GpuMemoryUse, cache_bytes: float, usual_bytes: float) -> float:
        """`usual_bytes` is the cache of these settings before any is given up for headroom."""
        unchanged = self._unchanged
        price = CHANGE * (settings.utilization != unchanged.utilization)
        price += CHANGE * (settings.kv_cache_bytes != unchanged.kv_cache_bytes)
        price += HIGHER_UTILIZATION * ((settings.utilization or 0) > self._problem.first_limits.utilization)
        expected = self._expected_requests * self._request_bytes(use)
        counted = cache_bytes * min(1, expected / max(1, cache_bytes, usual_bytes))
        return price + max(0, self._of_cache(use, counted) - self._expected_price)

    def _request_bytes(self, use: GpuMemoryUse) -> float:
        length = min(REQUEST_TOKENS, self._problem.wanted_length)
        return max(1, use.request_bytes(length))

    def _of_cache(self, use: GpuMemoryUse, cache_bytes: float) -> float:
        setup = self._problem.setup
        requests = max(1, cache_bytes / self._request_bytes(use)) if setup.shape.caches else use.limits.step_seqs
        at_once = request_slowdown(speed_class_of(setup), min(requests, use.limits.step_seqs, self._most_requests))
        return (1 - _SHORT_REQUEST_SHARE) * at_once - _CACHE_HALVING * math.log2(requests)

    def of_context(self, length: int) -> float:
        problem, prefer = self._problem, self._problem.policy.prefer
        usual = _TYPED_CONTEXT if problem.length_is_typed or prefer == "context" else _UNTYPED_CONTEXT
        usual = _UNWANTED_CONTEXT if prefer == "speed" else usual
        at_all, halving = _PROMISED_CONTEXT if problem.promised_length else usual
        halvings = math.log2(problem.wanted_length / length)
        return CHANGE + at_all + halving * halvings if halvings > 0 else 0
