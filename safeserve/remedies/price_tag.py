"""What a candidate gives up, against the first launch of one problem. The prices themselves are in `prices.py`."""

from collections.abc import Sequence

from safeserve.budget.setup import Limits
from safeserve.diagnosis.sites import Follows
from safeserve.engine.knobs import Knobs
from safeserve.remedies import prices
from safeserve.remedies.costs import Load, load_of, request_bytes
from safeserve.remedies.knob_table import KnobRow
from safeserve.remedies.predict import predict
from safeserve.remedies.problem import Problem


class PriceTag:
    def __init__(self, problem: Problem, unchanged: Knobs) -> None:
        self._problem, self._unchanged, costs = problem, unchanged, problem.costs
        load = load_of(costs, unchanged)
        self._unchanged_price = prices.settings_price(problem.setup, unchanged, load.limits)
        # A failure is no occasion to improve the cache, so only as much counts as the command had, or needed.
        needed = request_bytes(costs, load, problem.wanted_length, problem.workload)
        self._expected_bytes = max(predict(costs, unchanged, load).cache_bytes, needed)
        self._expected_price = self._of_cache(load, self._expected_bytes)
        self._expected_requests = self._expected_bytes / self._request_bytes(load)

    def is_accused(self, knob: KnobRow) -> bool:
        return not self._problem.accused.isdisjoint(knob.shrinks)

    def of_settings(self, knobs: Knobs, limits: Limits, changed: Sequence[KnobRow]) -> float:
        """All but the headroom and the context."""
        price = max(0, prices.settings_price(self._problem.setup, knobs, limits) - self._unchanged_price)
        for knob in (knob for knob in changed if knob.name != "max_model_len"):
            is_typed = getattr(self._problem.permitted, knob.name) != getattr(Knobs, knob.name) and not knob.permission
            price += prices.TYPED_CHANGE if is_typed else prices.CHANGE
            # Whatever makes the weights smaller makes room for everything.
            makes_room = not knob.shrinks or Follows.WEIGHTS in knob.shrinks
            price += 0 if makes_room or self.is_accused(knob) else prices.UNACCUSED
        return price

    def raises_utilization(self, knobs: Knobs, load: Load) -> bool:
        return (knobs.utilization or 0) > load.limits.utilization

    def of_headroom(self, knobs: Knobs, load: Load, cache_bytes: float, usual_bytes: float) -> float:
        """`usual_bytes` is the cache of these settings before any is given up for headroom."""
        unchanged = self._unchanged
        price = prices.CHANGE * (knobs.utilization != unchanged.utilization)
        price += prices.CHANGE * (knobs.kv_cache_bytes != unchanged.kv_cache_bytes)
        price += prices.HIGHER_UTILIZATION * ((knobs.utilization or 0) > self._problem.first_limits.utilization)
        expected = self._expected_requests * self._request_bytes(load)
        counted = cache_bytes * min(1, expected / max(1, cache_bytes, usual_bytes))
        return price + max(0, self._of_cache(load, counted) - self._expected_price)

    def _request_bytes(self, load: Load) -> float:
        length = min(prices.REQUEST_TOKENS, self._problem.wanted_length)
        return max(1, request_bytes(self._problem.costs, load, length))

    def _of_cache(self, load: Load, cache_bytes: float) -> float:
        setup = self._problem.setup
        requests = max(1, cache_bytes / self._request_bytes(load)) if setup.shape.caches else load.limits.step_seqs
        return prices.capacity_price(setup, load.limits, requests)

    def of_context(self, length: int) -> float:
        problem = self._problem
        if length >= problem.wanted_length:
            return 0
        kind = {"typed": problem.length_is_typed, "promised": bool(problem.promised_length)}
        return prices.CHANGE + prices.context_price(problem.wanted_length, length, prefer=problem.policy.prefer, **kind)
