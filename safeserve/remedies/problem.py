"""One decision: what was asked, what may change, what has happened, and the limits that follow from those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from safeserve.budget.cache import Workload
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Limits, Setup
from safeserve.diagnosis.sites import ScalesWith, Site
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, OVERRUNS, FailureDetail, LogFact, Stage
from safeserve.engine.release import Feature, Sizing
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.evidence import failed_step, is_about_gpu_bytes, suspect_of
from safeserve.remedies.learn import USUAL_LENGTH, learn
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.remedies.prediction import CalibratedEstimate, compile_key
from safeserve.remedies.types import Attempt

SAME = "the same settings again"
AUTO_LENGTH = "auto"  # among the withdrawn settings, when vLLM rejected only that value of --max-model-len
SHORTER_CONTEXT = "shorter-context"  # the permission to break a promised length
# `vllm preload` files its weights under these. With other values, vLLM loads a second copy beside them.
_IN_THE_WEIGHTS_KEY = ("tensor_parallel", "kv_cache_dtype", "text_only", "quantization")
_CURES_OF_AN_OOM = {"expandable_segments": True, "autotune": False}


def keeps_compilations(setup: Setup, history: Sequence[Attempt]) -> bool:
    """False once vLLM has compiled one thing twice, or has sized its cache without a word about compiling."""
    compiled = [compile_key(setup, attempt.settings) for attempt in history if attempt.has_compiled]
    sized = (one for one in history if one.diagnosis.figures.keys() & {"available_kv_bytes", "max_concurrency"})
    is_silent = any(not (one.settings.eager or one.has_compiled or one.was_warm) for one in sized)
    return len(set(compiled)) == len(compiled) and not (is_silent or setup.is_emulated)


@dataclass(frozen=True)
class Problem:
    calibrated: CalibratedEstimate
    permitted: VllmSettings  # what was typed, within --safe-memory and the host's reserve
    policy: Policy
    history: Sequence[Attempt]
    withdrawn: frozenset[str] = frozenset()  # settings whose change vLLM did not accept

    @classmethod
    def of(
        cls,
        setup: Setup,
        permitted: VllmSettings,
        policy: Policy,
        history: Sequence[Attempt],
        earlier: Sequence[Attempt] = (),
    ) -> "Problem":
        """`earlier` holds starts of other runs. They teach costs, but what they compiled may be gone."""
        calibrated = learn(setup, [*earlier, *history])
        # A failed start keeps its compilation too.
        keys = (compile_key(calibrated.setup, one.settings) for one in history if one.has_compiled or one.was_warm)
        warm = frozenset(keys if keeps_compilations(calibrated.setup, history) else ())
        return cls(replace(calibrated, warm=warm), permitted, policy, history)

    def supposing(self, **figures: Any) -> "Problem":
        return replace(self, calibrated=replace(self.calibrated, **figures))

    def with_policy(self, **limits: Any) -> "Problem":
        return replace(self, policy=replace(self.policy, **limits))

    @property
    def setup(self) -> Setup:
        return self.calibrated.setup

    @property
    def last(self) -> Attempt:
        return self.history[-1]

    @cached_property
    def first(self) -> VllmSettings:
        """No remedy goes above the first launch's settings, as the fixed cures since have mended them."""
        first = self.history[0].settings
        for before, after in pairwise(self.history):
            cures = () if is_about_gpu_bytes(before) else before.settings.differences(after.settings)
            first = replace(first, **{name: getattr(after.settings, name) for name in cures})
        return first

    @cached_property
    def latest(self) -> VllmSettings:
        """The last launch's settings, without a fixed cure whose first use did not get past the step that failed."""
        *earlier, last = self.history
        settings = last.settings
        if earlier and failed_step(last) and failed_step(last) is failed_step(earlier[-1]):
            for name, cure in _CURES_OF_AN_OOM.items():
                if getattr(settings, name) is cure and all(getattr(one.settings, name) is not cure for one in earlier):
                    settings = replace(settings, **{name: getattr(earlier[-1].settings, name)})
        return settings

    @cached_property
    def first_limits(self) -> Limits:
        return self.setup.limits(self.first)

    @cached_property
    def workload(self) -> Workload:
        return self.policy.workload(self.setup)

    @cached_property
    def suspect(self) -> Site:
        return suspect_of(self.setup, self.last)

    @cached_property
    def likely_causes(self) -> frozenset[ScalesWith]:
        """What some failure points to, unless a lower limit has since shown it to make no difference."""
        named = {(failed_step(one), cause) for one in self.history for cause in suspect_of(self.setup, one).scales_with}
        return frozenset(cause for _, cause in named - self.calibrated.ruled_out)

    @property
    def cache_comes_first(self) -> bool:
        """Whether a smaller KV cache would have left room for the allocation that failed."""
        found, sizing = self.last.diagnosis, self.setup.sizing(self.last.settings)
        is_sized_later = sizing is Sizing.EXTENSIBLE and found.stage is not Stage.SERVING
        is_sized_later |= found.part is FailureDetail.CUDAGRAPH_PROFILING
        cache = found.figures.get("available_kv_bytes", found.figures.get("total_bytes", math.inf))
        return found.stage in OVERRUNS and not is_sized_later and found.refused_bytes < cache

    def what_has_changed(self, attempt: Attempt) -> str | None:
        """Why its settings would now get another KV cache. The search weighs them once more, like any others."""
        then, now, was_short = attempt.card, self.setup.card, attempt.diagnosis.stage in (*NEEDS_MORE_CACHE, Stage.NONE)
        if attempt.predicted or attempt.settings.kv_cache_bytes:
            return None
        is_warm_now = attempt.has_compiled and compile_key(self.setup, attempt.settings) in self.calibrated.warm
        if is_warm_now and was_short and self.setup.compile_takes_from_cache:
            return f"{SAME}: compiling took memory from the KV cache, and a second start need not compile"
        if then and now and now.measured and abs(now.free_bytes - then.free_bytes) > NEIGHBOUR_BYTES:
            did = "released" if now.free_bytes > then.free_bytes else "taken"
            return f"{SAME}: another process has {did} memory since, and vLLM sizes its cache to what is free"
        return None

    def may_change(self, setting: str) -> bool:
        needs_other_weights = self.setup.fixed_flags.weights_held_elsewhere and setting in _IN_THE_WEIGHTS_KEY
        return not (self.policy.locks(setting) or setting in self.withdrawn or needs_other_weights)

    def without(self, *settings: str) -> "Problem":
        """The same problem, where these may not change either."""
        return replace(self, withdrawn=self.withdrawn.union(settings))

    def logged(self, figure: str) -> float:
        """The highest value that any attempt logged, or zero."""
        return max(attempt.diagnosis.figures.get(figure, 0) for attempt in self.history)

    @cached_property
    def signs(self) -> frozenset[LogFact]:
        """Of all the attempts."""
        return frozenset(sign for attempt in self.history for sign in attempt.diagnosis.signs)

    @cached_property
    def promised_length(self) -> int | None:
        """The context that clients have been given, which a restart keeps."""
        return next((attempt.served_length for attempt in reversed(self.history) if attempt.served_length), None)

    @cached_property
    def known_length(self) -> int | None:
        return self.promised_length or self.setup.limits(self.permitted).length

    @property
    def wanted_length(self) -> int:
        return self.known_length or USUAL_LENGTH

    @property
    def length_is_typed(self) -> bool:
        return self.permitted.fixed_length is not None

    @cached_property
    def may_shorten(self) -> bool:
        return self.may_change("max_model_len") and (not self.promised_length or SHORTER_CONTEXT in self.policy.allowed)

    @property
    def may_use_auto(self) -> bool:
        usable = self.setup.release.has(Feature.AUTO_LENGTH) and AUTO_LENGTH not in self.withdrawn
        # Without chunked prefill the batch must hold the whole length, which `auto` decides too late.
        whole_prompts = self.setup.fixed_flags.chunked_prefill is False
        is_for_several = self.workload.requests > 1  # `auto` fills the cache with one request.
        return usable and self.may_shorten and not (is_for_several or whole_prompts or self.promised_length)

    @cached_property
    def least_length(self) -> int:
        floor = max(self.policy.least_length, self.setup.fixed_flags.least_length)
        return min(floor, self.wanted_length) if self.may_shorten else self.wanted_length

    @property
    def can_be_planned(self) -> bool:
        """Whether the judge can tell which other command would start. A restart has clients to keep its word to."""
        return bool(self.setup.model and self.setup.card and self.setup.card.measured and not self.promised_length)

    @property
    def is_extensible(self) -> bool:
        return self.setup.sizing(self.first) is Sizing.EXTENSIBLE

    @property
    def is_unified(self) -> bool:
        card = self.calibrated.card
        return card.unified or (not card.measured and LogFact.UNIFIED in self.signs)

    @property
    def is_multimodal(self) -> bool:
        failed_there = any(attempt.diagnosis.part is FailureDetail.ENCODER for attempt in self.history)
        return bool(self.setup.shape.vision or self.logged("encoder_tokens") or failed_there)

    @property
    def fewest_seqs(self) -> int:
        return max(self.policy.min_seqs, self.workload.requests, self.setup.fixed_flags.least_seqs)
