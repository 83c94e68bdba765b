"""The one answer to whether settings fit a GPU.

A start has several limits, and the estimate gives a range for the room that is left under each. The settings fit if
every limit has room at the low end of its range, and do not if one has none even at the high end. Only a failure that
`remedies/proof.py` proves may stop a launch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from safeserve.budget.cache import most_seqs
from safeserve.budget.estimate import VARIATION_BYTES, Budget, estimate, fixed_cache_bytes, shrinkage_bytes, unmodelled
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Setup
from safeserve.budget.support import rejection
from safeserve.diagnosis.stages import SHORTAGES, Diagnosis, FailureDetail, Stage
from safeserve.engine.vllm_settings import AUTO, VllmSettings
from safeserve.remedies.learn import learn
from safeserve.remedies.prediction import CalibratedEstimate, Step, memory_use, predict
from safeserve.remedies.proof import CERTAIN_FAILURES, certain_failure
from safeserve.remedies.types import Attempt
from safeserve.units import MIB, size

# How much more cache the emulator has given than a real GPU, at the most, on starts that it was not fitted to.
EMULATOR_ERROR_BYTES = 300 * MIB


class Answer(IntEnum):
    YES = 0
    MAYBE = 1
    NO = 2


@dataclass(frozen=True)
class Judgement:
    by_range: Answer  # what the estimate's range says, even where that is a guess
    reason: str
    failure: Diagnosis | None = None  # what is likeliest to go wrong, where that is known
    is_proved: bool = False  # that failure
    is_guess: bool = False  # something is not modelled or not known, so the range need not hold
    budget: Budget | None = None  # Without one, the figures below mean nothing.
    length: int = 0  # the context. With `auto`, the one to expect
    need_bytes: int = 0  # of the cache, for that context and the workload
    longest: int = 0  # the context that the expected cache holds
    surely_longest: int = 0  # and that the smallest one does

    @property
    def answer(self) -> Answer:
        return Answer.MAYBE if self.is_guess else self.by_range

    @property
    def is_rejected(self) -> bool:
        """Whatever the memory."""
        return self.failure is not None and self.failure.stage is Stage.NOT_MEMORY


class _Limit(NamedTuple):
    least_room: float
    most_room: float
    failure: Diagnosis
    words: str

    @property
    def answer(self) -> Answer:
        return Answer.YES if self.least_room >= 0 else Answer.MAYBE if self.most_room >= 0 else Answer.NO

    @property
    def risk(self) -> float:
        """The share of the range that has no room."""
        if self.answer is not Answer.MAYBE:
            return float(self.answer is Answer.NO)
        return -self.least_room / (self.most_room - self.least_room)


def _measured_budget(calibrated: CalibratedEstimate, settings: VllmSettings, earlier: Sequence[Attempt]) -> Budget:
    """The figures that a launch with these very settings logged, completed from what the launches taught."""
    use = memory_use(calibrated, settings)
    caches = sorted(
        predict(replace(calibrated, overheads=(one,)), settings).cache_bytes for one in calibrated.overheads
    )
    logged = next((one.diagnosis.figures for one in reversed(earlier) if one.settings == settings), {})
    variation = EMULATOR_ERROR_BYTES if calibrated.setup.is_emulated else VARIATION_BYTES / 2
    variation = 0 if fixed_cache_bytes(calibrated.setup, settings) else variation
    parts = (
        use.weight_bytes,
        logged.get("activation_bytes", use.set_aside.profile_bytes),
        logged.get("non_torch_bytes", max(0, use.outside_bytes + use.set_aside.outside_bytes)),
        logged.get("graph_bytes", calibrated.graph_scale * use.graph_bytes),
        caches[len(caches) // 2],
        caches[0] - variation,
        caches[-1] + variation,
    )
    return Budget(calibrated.card.total_bytes, *map(int, parts))


def _cache_limit(setup: Setup, what: str, budget: Budget, need: int) -> _Limit:
    needs, cache = f"{what} needs", budget.kv_cache_bytes
    words = f"{needs} {size(need)} of cache, and about {size(max(0, cache))} is left for it"
    if budget.kv_cache_bytes_low < need <= budget.kv_cache_bytes_high:
        words += f" (between {size(max(0, budget.kv_cache_bytes_low))} and {size(budget.kv_cache_bytes_high)})"
    if budget.kv_cache_bytes_low == budget.kv_cache_bytes_high < need:
        words = f"{needs} {size(need - cache)} more than the {size(cache)} of cache that the flags fix"
    if not setup.shape.caches:
        words = "the model keeps no KV cache"
    rooms = budget.kv_cache_bytes_low - need, budget.kv_cache_bytes_high - need
    return _Limit(*rooms, Diagnosis(Stage.KV_TOO_SMALL), words)


def _state_limits(setup: Setup, settings: VllmSettings, budget: Budget) -> Iterator[_Limit]:
    seqs, shrinkage = setup.limits(settings).seqs, shrinkage_bytes(setup, settings, budget)
    caches = budget.kv_cache_bytes_low, budget.kv_cache_bytes, budget.kv_cache_bytes_high
    fewest, likely, most = (most_seqs(setup, settings, cache + shrinkage) for cache in caches)
    if fewest is not None and most is not None:
        words = f"vLLM needs a Mamba state block for each of {seqs} sequences, and has about {likely}"
        yield _Limit(fewest - seqs, most - seqs, Diagnosis(Stage.STATE_BLOCKS), words)


def _step_limits(calibrated: CalibratedEstimate, settings: VllmSettings) -> Iterator[_Limit]:
    """The steps that come before the cache is sized, or that must fit beside it."""
    setup, spare = calibrated.setup, predict(calibrated, settings).spare_bytes
    unfixed = replace(setup, fixed_flags=replace(setup.fixed_flags, fixed_blocks=None))
    if not (own := estimate(unfixed, replace(settings, kv_cache_bytes=None))):
        return
    # The range of a cache that vLLM sizes by itself is that of everything else on the GPU.
    below, above = own.kv_cache_bytes - own.kv_cache_bytes_low, own.kv_cache_bytes_high - own.kv_cache_bytes
    if (room := spare.pop(Step.CUDAGRAPH_PROFILING, None)) is not None:
        words = f"the cache with which vLLM tries out its CUDA graphs {_leaves(room)}"
        yield _Limit(
            room - below, room + above, Diagnosis(Stage.GRAPH_CAPTURE, part=FailureDetail.CUDAGRAPH_PROFILING), words
        )
    room = min(spare.values())
    failure = Diagnosis(Stage.KV_ALLOC if spare[Step.CACHE] < 0 else Stage.WARMUP)
    if fixed := fixed_cache_bytes(setup, settings):
        yield _Limit(room - below, room + above, failure, f"a KV cache of {size(fixed)} {_leaves(room)}")
    else:  # vLLM measures most of what the estimate may have missed, and takes that out of the cache.
        yield _Limit(room, math.inf, failure, f"vLLM's largest step beside the KV cache {_leaves(room)}")


def _leaves(room: float) -> str:
    return f"leaves about {size(room)} free" if room >= 0 else f"takes about {size(-room)} more than the GPU has"


def judge(setup: Setup, settings: VllmSettings, policy: Policy, earlier: Sequence[Attempt] = ()) -> Judgement:
    """`earlier` holds launches of this model on this GPU and release, which overrule the estimate."""
    found = _by_memory(setup, settings, policy, earlier)
    has_started = any(one.came_up and one.settings.kv_cache_dtype == settings.kv_cache_dtype for one in earlier)
    if not has_started and (why := rejection(setup, settings)):
        failure = Diagnosis(Stage.NOT_MEMORY, cause=why)
        return replace(found, by_range=Answer.NO, reason=why, failure=failure, is_proved=False, is_guess=False)
    return found


def _by_memory(setup: Setup, settings: VllmSettings, policy: Policy, earlier: Sequence[Attempt]) -> Judgement:
    calibrated, workload = learn(setup, earlier), policy.workload(setup)
    budget = _measured_budget(calibrated, settings, earlier) if earlier else estimate(setup, settings)
    length = calibrated.setup.limits(settings).length
    if not (budget and length):
        unknown = "too little is known of the GPU or the model to estimate"
        return Judgement(Answer.MAYBE, unknown, is_guess=True, budget=None)

    use, most = memory_use(calibrated, settings), setup.length_limit or length
    surely, likely = (use.longest(one, most, workload) for one in (budget.kv_cache_bytes_low, budget.kv_cache_bytes))
    least = length
    if settings.max_model_len == AUTO:
        least = min(policy.least_length, length)
        length = max(least, min(likely, length))

    def need(tokens: int) -> int:
        return int(use.request_bytes(tokens, workload)) if setup.shape.caches else 0

    context = f"the shortest context that is allowed, {least:,} tokens," if least < length else "the context"
    cache = _cache_limit(setup, "the workload" if policy.concurrency else context, budget, need(least))
    if least < length and cache.answer is Answer.YES:
        cache = cache._replace(words=f"about {size(budget.kv_cache_bytes)} is left for the cache")
    limits = [cache, *_state_limits(setup, settings, budget)]
    has_started = any(one.settings == settings and one.came_up for one in earlier)
    limits += [] if has_started else _step_limits(calibrated, settings)
    worst = max(limits, key=lambda limit: (limit.answer, limit.risk))
    close = ", which is too close to call" if worst.answer is Answer.MAYBE else ""
    failure = None if worst.answer is Answer.YES else worst.failure
    found = Judgement(
        worst.answer, worst.words + close, failure, False, False, budget, length, need(length), likely, surely
    )

    if not has_started and (proved := certain_failure(setup, settings, policy)):
        reason = cache.words if proved.stage in SHORTAGES else f"as given, the command {CERTAIN_FAILURES[proved.stage]}"
        return replace(found, by_range=Answer.NO, reason=reason, failure=proved, is_proved=True)
    if not earlier and (guesses := unmodelled(setup, settings)):
        reason = f"the estimate does not model {', '.join(guesses)}"
        assert setup.card
        too_large = f"the weights are {size(budget.weights_bytes - setup.card.free_bytes)} too large for the GPU"
        shortage = too_large if budget.weights_bytes > setup.card.free_bytes else found.reason
        reason += f", but by it {shortage}" if found.by_range is Answer.NO else ""
        return replace(found, reason=reason, is_guess=True)
    return found
