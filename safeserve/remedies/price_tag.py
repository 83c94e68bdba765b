"""What a candidate gives up, against the first launch of one problem. The prices themselves are in `prices.py`."""

from collections.abc import Sequence

from safeserve.budget.setup import Limits
from safeserve.diagnosis.sites import ScalesWith
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.remedies import prices
from safeserve.remedies.costs import GpuMemoryUse, memory_use, request_bytes
from safeserve.remedies.predict import predict
from safeserve.remedies.problem import Problem
from safeserve.remedies.setting_table import SettingRow


class PriceTag:
    def __init__(self, problem: Problem, unchanged: VllmSettings) -> None:
        self._problem, self._unchanged, calibrated = problem, unchanged, problem.calibrated
        use = memory_use(calibrated, unchanged)
        self._unchanged_price = prices.settings_price(problem.setup, unchanged, use.limits)
        # A failure is no occasion to improve the cache, so only as much counts as the command had, or needed.
        needed = request_bytes(calibrated, use, problem.wanted_length, problem.workload)
        self._expected_bytes = max(predict(calibrated, unchanged, use).cache_bytes, needed)
        self._expected_price = self._of_cache(use, self._expected_bytes)
        self._expected_requests = self._expected_bytes / self._request_bytes(use)

    def is_accused(self, setting: SettingRow) -> bool:
        return not self._problem.likely_causes.isdisjoint(setting.shrinks)

    def of_settings(self, settings: VllmSettings, limits: Limits, changed: Sequence[SettingRow]) -> float:
        """All but the headroom and the context."""
        price = max(0, prices.settings_price(self._problem.setup, settings, limits) - self._unchanged_price)
        for setting in (setting for setting in changed if setting.name != "max_model_len"):
            is_typed = (
                getattr(self._problem.permitted, setting.name) != getattr(VllmSettings, setting.name)
                and not setting.permission
            )
            price += prices.TYPED_CHANGE if is_typed else prices.CHANGE
            # Whatever makes the weights smaller makes room for everything.
            makes_room = not setting.shrinks or ScalesWith.WEIGHTS in setting.shrinks
            price += 0 if makes_room or self.is_accused(setting) else prices.UNACCUSED
        return price

    def raises_utilization(self, settings: VllmSettings, use: GpuMemoryUse) -> bool:
        return (settings.utilization or 0) > use.limits.utilization

    def of_headroom(self, settings: VllmSettings, use: GpuMemoryUse, cache_bytes: float, usual_bytes: float) -> float:
        """`usual_bytes` is the cache of these settings before any is given up for headroom."""
        unchanged = self._unchanged
        price = prices.CHANGE * (settings.utilization != unchanged.utilization)
        price += prices.CHANGE * (settings.kv_cache_bytes != unchanged.kv_cache_bytes)
        price += prices.HIGHER_UTILIZATION * ((settings.utilization or 0) > self._problem.first_limits.utilization)
        expected = self._expected_requests * self._request_bytes(use)
        counted = cache_bytes * min(1, expected / max(1, cache_bytes, usual_bytes))
        return price + max(0, self._of_cache(use, counted) - self._expected_price)

    def _request_bytes(self, use: GpuMemoryUse) -> float:
        length = min(prices.REQUEST_TOKENS, self._problem.wanted_length)
        return max(1, request_bytes(self._problem.calibrated, use, length))

    def _of_cache(self, use: GpuMemoryUse, cache_bytes: float) -> float:
        setup = self._problem.setup
        requests = max(1, cache_bytes / self._request_bytes(use)) if setup.shape.caches else use.limits.step_seqs
        return prices.capacity_price(setup, use.limits, requests)

    def of_context(self, length: int) -> float:
        problem = self._problem
        if length >= problem.wanted_length:
            return 0
        kind = {"typed": problem.length_is_typed, "promised": bool(problem.promised_length)}
        return prices.CHANGE + prices.context_price(problem.wanted_length, length, prefer=problem.policy.prefer, **kind)
