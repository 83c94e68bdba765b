"""One decision: what was asked, what may change, what has happened, and the limits that follow from those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from safeserve.budget.cache import Workload
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Limits, Setup
from safeserve.diagnosis.sites import ScalesWith, Site
from safeserve.diagnosis.stages import LogFact
from safeserve.engine.release import Feature
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies.compiling import warm_keys
from safeserve.remedies.costs import CalibratedEstimate
from safeserve.remedies.guesses import failed_step, is_about_gpu_bytes
from safeserve.remedies.learn import USUAL_LENGTH, learn
from safeserve.remedies.suspects import suspect_of
from safeserve.remedies.types import Attempt

AUTO_LENGTH = "auto"  # among the withdrawn settings, when vLLM rejected only that value of --max-model-len
SHORTER_CONTEXT = "shorter-context"  # the permission to break a promised length
# `vllm preload` files its weights under these. With other values, vLLM loads a second copy beside them.
_IN_THE_WEIGHTS_KEY = ("tensor_parallel", "kv_cache_dtype", "text_only")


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
        return cls(replace(calibrated, warm=warm_keys(calibrated.setup, history)), permitted, policy, history)

    @property
    def setup(self) -> Setup:
        return self.calibrated.setup

    @property
    def last(self) -> Attempt:
        return self.history[-1]

    @cached_property
    def first(self) -> VllmSettings:
        """No remedy goes above the first launch's settings: a saved profile's cuts had their reasons.

        They count as mended by the fixed cures since, which a search must not undo.
        """
        first = self.history[0].settings
        for before, after in pairwise(self.history):
            if not is_about_gpu_bytes(before):
                cures = {
                    setting: getattr(after.settings, setting) for setting in before.settings.differences(after.settings)
                }
                first = replace(first, **cures)
        return first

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
        """What some failure points to, unless a cut has since shown it to make no difference."""
        named = {
            (failed_step(one), scales_with)
            for one in self.history
            for scales_with in suspect_of(self.setup, one).scales_with
        }
        return frozenset(scales_with for _, scales_with in named - self.calibrated.ruled_out)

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
        return usable and self.may_shorten and not (self.policy.concurrency or whole_prompts or self.promised_length)

    @cached_property
    def least_length(self) -> int:
        floor = max(self.policy.least_length, self.setup.fixed_flags.least_length)
        return min(floor, self.wanted_length) if self.may_shorten else self.wanted_length
