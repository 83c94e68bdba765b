"""The cheapest untried settings, counting the launches that they are likely to waste.

It changes one knob at a time for as long as that lowers the score, from the leanest settings, with and without eager
mode, and from the last launch's. For each combination it solves for the share of the card and the context.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from safeserve.budget.cache import in_whole_blocks, most_seqs
from safeserve.diagnosis.stages import SHORTAGES
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.remedies import knob_table as table
from safeserve.remedies.knob_table import KNOBS, Knob, context_price, values_of
from safeserve.remedies.memory_share import memory_shares
from safeserve.remedies.predict import Load, Prediction, load_of, longest, predict, request_bytes
from safeserve.remedies.problem import Problem
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.types import Attempt
from safeserve.units import MIB

# Settings that are less likely than this to work are not worth a launch.
_LEAST_CHANCE = 0.01
# A context is fitted this many spreads below the cache that is expected.
_CONTEXT_MARGINS = (1.2, 3)
_NEAR_CERTAINTY = 0.99  # Beyond this chance, no smaller cache or context is tried.
_LEAST_AGREEMENT = 0.99  # between what a log shows and what the model's files imply
_STRIDE = 2  # how many values up and down from its present one a knob is tried at


@dataclass(frozen=True)
class Candidate:
    knobs: Knobs
    price: float
    chance: float
    score: float


def _holds(spare_bytes: float, spread_bytes: float) -> float:
    """The chance that a cache is large enough, by Student's t with 2 degrees of freedom: its errors have long tails."""
    return 0.5 + 0.5 * spare_bytes / math.sqrt(spare_bytes**2 + spread_bytes**2)


class Search:
    def __init__(self, problem: Problem, launch_price: float | None = None) -> None:
        self._problem, self._costs = problem, problem.costs
        failures = sum(attempt.diagnosis.stage.is_memory and not attempt.predicted for attempt in problem.history)
        self._launch_price = launch_price or table.wasted_launch_price(failures)
        self._values = {knob: values for knob in KNOBS if (values := values_of(knob, problem))}
        self._base = self._unchanged()
        self._tried = {attempt.knobs for attempt in problem.history}
        shortages = [attempt.knobs for attempt in problem.history if attempt.diagnosis.stage in SHORTAGES]
        self._too_small_bytes = predict(self._costs, shortages[-1]).cache_bytes if shortages else -math.inf
        self._known: dict[Knobs, Candidate | None] = {}

    def _unchanged(self) -> Knobs:
        """The first launch's settings, with the context that is wanted and the fixed cures made since."""
        problem = self._problem
        base = replace(problem.last.knobs, **{knob.name: getattr(problem.first, knob.name) for knob in KNOBS})
        length, promised = problem.asked.max_model_len, problem.promised_length
        if promised and (length == AUTO or promised != problem.setup.limits(problem.asked).length):
            length = promised
        return replace(base, max_model_len=length)

    def _leanest_limits(self, without: str = "") -> Knobs:
        leanest = self._base
        for knob, values in self._values.items():
            leaner = (replace(leanest, **{knob.name: value}) for value in reversed(values) if knob.name != without)
            leanest = next((knobs for knobs in leaner if self._setting_price(knobs) is not None), leanest)
        return leanest

    def leanest(self) -> Knobs:
        """Everything that may be given up, given up, with as much of the card as is permitted."""
        knobs = self._leanest_limits()
        shares = memory_shares(self._problem, knobs, load_of(self._costs, knobs))
        return max(shares, key=lambda one: predict(self._costs, one).cache_bytes, default=knobs)

    def best(self) -> Candidate | None:
        last = vars(self._problem.last.knobs)
        kept = {knob.name: last[knob.name] for knob, values in self._values.items() if last[knob.name] in values}
        # In eager mode the capture sizes do nothing, so no single change leads from there to the fewest graphs.
        starts = (self._leanest_limits(without="eager"), self._leanest_limits(), replace(self._base, **kept))
        found = [candidate for start in dict.fromkeys(starts) if (candidate := self._descend(start))]
        hopeful = (one for one in found if one.chance >= _LEAST_CHANCE and not self._is_doomed(one.knobs))
        return min(hopeful, key=lambda one: one.score, default=None)

    def _is_doomed(self, knobs: Knobs) -> bool:
        """The proof rests on the model's files, so it is void once a log has shown smaller weights or requests."""
        problem, costs = self._problem, self._costs
        files_hold = min(costs.weight_scale, costs.request_scale) > _LEAST_AGREEMENT
        return files_hold and bool(certain_failure(problem.setup, knobs, problem.policy))

    def best_chance(self) -> float:
        """Roughly, and much sooner than `best`: that of the leanest settings."""
        leanest = self._complete(self._leanest_limits())
        return leanest.chance if leanest else 0

    def _descend(self, knobs: Knobs) -> Candidate | None:
        best, settled = self._complete(knobs), None
        while knobs != settled:
            settled = knobs
            for knob, values in self._values.items():
                ladder, now = [getattr(self._base, knob.name), *values], getattr(knobs, knob.name)
                at = ladder.index(now) if now in ladder else 0
                # The ends, and the values nearby: the rest are reached step by step.
                for value in (ladder[0], *ladder[max(0, at - _STRIDE) : at + _STRIDE + 1], ladder[-1]):
                    candidate = self._complete(other := replace(knobs, **{knob.name: value}), best)
                    if candidate and (not best or candidate.score < best.score):
                        knobs, best = other, candidate
        return best

    def _setting_price(self, knobs: Knobs) -> float | None:
        """None for settings that vLLM would reject."""
        problem, limits, price = self._problem, self._problem.setup.limits(knobs), 0.0
        for knob in self._values:
            if getattr(knobs, knob.name) == getattr(self._base, knob.name):
                continue
            if not knob.allows(problem, knobs, limits):
                return None
            if knob.price:
                price += knob.price.amount * knob.share(problem, knobs, limits) * self._typed_factor(knob)
        return price

    def _typed_factor(self, knob: Knob) -> float:
        typed = getattr(self._problem.asked, knob.name) != getattr(Knobs, knob.name) and not knob.permission
        return table.TYPED_FACTOR if typed else 1

    def _complete(self, knobs: Knobs, to_beat: Candidate | None = None) -> Candidate | None:
        """These knobs with the best share of the card and the best context."""
        if knobs not in self._known:
            price = self._setting_price(knobs)
            if price is None or (to_beat and price >= to_beat.score):
                return None
            self._known[knobs] = self._best_completion(knobs, price)
        return self._known[knobs]

    def _best_completion(self, knobs: Knobs, price: float) -> Candidate | None:
        load, last, best = load_of(self._costs, knobs), self._problem.last.knobs, None
        for sized in memory_shares(self._problem, knobs, load):
            seen = predict(self._costs, sized, load)
            sized_price = price + self._cache_price(load, seen)
            if best and sized_price >= best.score and not self._raises(best.knobs):
                break  # A smaller share only loses more.
            for length, fits in self._contexts(sized, load, seen) if seen.chance else ():
                if (chance := seen.chance * fits) <= 0:
                    continue
                total = sized_price + context_price(self._problem, length)
                wasted = self._launch_price * (1 - chance) / chance
                if best and total + wasted >= best.score:
                    continue
                cut = knobs.max_model_len != AUTO and length < self._most_length(load)
                final = replace(sized, max_model_len=length) if cut else sized
                total += table.ANY_CHANGE.amount * len(last.differences(final))
                if final not in self._tried and (not best or total + wasted < best.score):
                    best = Candidate(final, total, chance, total + wasted)
            if seen.chance > _NEAR_CERTAINTY and not self._raises(sized):
                break
        return best

    def _most_length(self, load: Load) -> int:
        return min(self._problem.wanted_length, load.limits.length or self._problem.wanted_length)

    def _raises(self, knobs: Knobs) -> bool:
        return (knobs.utilization or 0) > self._problem.first_limits.utilization

    def price_of(self, working: Attempt) -> float:
        knobs = working.knobs
        load = load_of(self._costs, knobs)
        seen = predict(self._costs, knobs, load)
        length = int(min(load.limits.length or 1, working.diagnosis.figures.get("final_len", math.inf)))
        return (self._setting_price(knobs) or 0) + self._cache_price(load, seen) + context_price(self._problem, length)

    def _cache_price(self, load: Load, seen: Prediction) -> float:
        costs, problem = self._costs, self._problem
        if not costs.setup.shape.caches:
            return table.REQUESTS_HALVING.amount * math.log2(problem.first_limits.seqs / load.limits.seqs)
        request = request_bytes(costs, load, min(table.REQUEST_TOKENS, problem.wanted_length))
        cache = max(seen.cache_bytes, request)
        halvings = math.log2(problem.first_limits.seqs / min(cache / request, load.limits.seqs))
        cache_halvings = max(0, math.log2(costs.card.total_bytes / cache))
        return table.REQUESTS_HALVING.amount * halvings + table.CACHE_HALVING.amount * cache_halvings

    def _contexts(self, knobs: Knobs, load: Load, seen: Prediction) -> Iterator[tuple[int, float]]:
        """The contexts worth trying with this cache, and the chance that each fits."""
        problem, costs, least = self._problem, self._costs, self._problem.least_length
        most, for_states = self._most_length(load), self._state_bytes(knobs, load)

        def fits(length: int) -> float:
            if not costs.setup.shape.caches:
                return 1
            spare = seen.cache_bytes - request_bytes(costs, load, length, problem.workload)
            # vLLM counts the blocks for states before an extensible cache shrinks.
            spare = min(spare, seen.ceiling_bytes - for_states) if for_states else spare
            # vLLM has said what a cache of that size holds, so only a larger one may be hoped to hold more.
            no_larger = seen.cache_bytes <= self._too_small_bytes + MIB
            return 0 if spare < 0 and no_larger else _holds(spare, seen.spread_bytes)

        whole = fits(most)
        if knobs.max_model_len == AUTO:
            # It stops only at the model's limit, so a typed length that turns out to fit costs another launch.
            length = longest(costs, load, seen.cache_bytes, most - problem.length_is_typed)
            yield max(least, length), fits(least) - (whole if problem.length_is_typed else 0)
            return
        yield most, whole
        # Where the model's limit is not known, any number might be above it.
        if whole < _NEAR_CERTAINTY and problem.may_shorten and problem.known_length:
            for cache in {seen.cache_bytes - margin * seen.spread_bytes for margin in _CONTEXT_MARGINS}:
                length = longest(costs, load, cache, most, problem.workload)
                if length < most and (length := max(least, in_whole_blocks(length))) < most:
                    yield length, fits(length)

    def _state_bytes(self, knobs: Knobs, load: Load) -> float:
        """With full CUDA graphs, a hybrid model needs a block of the cache for every sequence."""
        each = self._costs.state_bytes * bool(load.limits.capture_size and knobs.graph_mode != "PIECEWISE")
        if not each and load.blocks.state_blocks and most_seqs(self._costs.setup, knobs, 0) is not None:
            each = load.blocks.block_bytes
        return load.limits.seqs * each
