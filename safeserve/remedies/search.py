"""The cheapest untried settings, counting the launches that they are likely to waste.

It changes one knob at a time for as long as that lowers the score. It starts from several places: from the leanest
values of the accused knobs, of all knobs with and without eager mode, of those that need no new compile, and from the
last launch's. For each combination it solves for the headroom and the context.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from safeserve.budget.cache import in_whole_blocks, most_seqs
from safeserve.diagnosis.stages import NEEDS_MORE_CACHE, SHORTAGES, Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.remedies import prices
from safeserve.remedies.compiling import NOT_IN_THE_KEY, compile_key, has_compiled, keeps_compilations
from safeserve.remedies.costs import Load, load_of, longest, request_bytes
from safeserve.remedies.knob_table import KNOBS, KnobRow, values_of
from safeserve.remedies.memory_share import memory_shares, sure_cache_bytes
from safeserve.remedies.predict import Prediction, predict
from safeserve.remedies.price_tag import PriceTag
from safeserve.remedies.problem import Problem
from safeserve.remedies.proof import certain_failure
from safeserve.remedies.repeats import what_has_changed
from safeserve.remedies.types import Attempt
from safeserve.units import MIB

# Settings that are less likely than this to work are tried only as the last resort.
_LEAST_CHANCE = 0.01
# A context is fitted this many spreads below the cache that is expected.
_CONTEXT_MARGINS = (1.2, 3)
_NEAR_CERTAINTY = 0.99  # Beyond this chance, no smaller cache or context is tried.
_LEAST_AGREEMENT = 0.99  # between what a log shows and what the model's files imply
_STRIDE = 2  # how many values up and down from its present one a knob is tried at


@dataclass(frozen=True)
class Candidate:
    knobs: Knobs
    price: float  # of what it gives up
    chance: float  # that it starts and serves
    score: float  # the price, and that of the launches which it is likely to take


class _Fit(NamedTuple):
    """One way to settle the context, once the other settings and the headroom have been chosen."""

    length: int
    chance: float  # that the cache holds it
    compiles: bool
    second_start: float = 0  # the chance that it takes one
    shortens: float = 1  # the chance that the context is no longer than `length`
    flag_value: int | None = None  # for --max-model-len, where that differs from the other settings'


def _holds(spare_bytes: float, spread_bytes: float) -> float:
    """The chance that a cache is large enough, by Student's t with 2 degrees of freedom: its errors have long tails."""
    return 0.5 + 0.5 * spare_bytes / math.sqrt(spare_bytes**2 + spread_bytes**2)


class Search:
    def __init__(self, problem: Problem, launch_price: float | None = None, least_chance: float = 0) -> None:
        self._problem, self._costs, self._least_chance = problem, problem.costs, least_chance
        failures = sum(attempt.diagnosis.stage.is_memory and not attempt.predicted for attempt in problem.history)
        self._launch_price = launch_price or prices.wasted_launch_price(failures)
        self._cold = replace(self._costs, warm=frozenset())
        self._may_be_warm = keeps_compilations(problem.setup, problem.history)
        self._values = {knob: values for knob in KNOBS if (values := values_of(knob, problem))}
        self._unchanged = self._first_as_wanted()
        self._prices = PriceTag(problem, self._unchanged)
        launches = Counter(attempt.knobs for attempt in problem.history)
        may_repeat = {one.knobs for one in problem.history if what_has_changed(problem, one)}
        # A start that worked was ended for settings that have failed since, so it is there to go back to.
        may_repeat |= {one.knobs for one in problem.history[:-1] if one.diagnosis.stage is Stage.NONE}
        self._tried = {knobs for knobs, count in launches.items() if count > 1 or knobs not in may_repeat}
        self._too_small_bytes, self._optimism_bytes = self._last_short_cache()
        self._known: dict[Knobs, Candidate | None] = {}

    def _first_as_wanted(self) -> Knobs:
        """The first launch's settings, with the context that is wanted and the fixed cures made since."""
        problem = self._problem
        base = replace(problem.last.knobs, **{knob.name: getattr(problem.first, knob.name) for knob in KNOBS})
        length, promised = problem.permitted.max_model_len, problem.promised_length
        if promised and (length == AUTO or promised != problem.setup.limits(problem.permitted).length):
            length = promised
        return replace(base, max_model_len=length)

    def _last_short_cache(self) -> tuple[float, float]:
        """Its size as predicted, and by how much that prediction would wrongly have held its context."""
        short = next((one for one in reversed(self._problem.history) if one.diagnosis.stage in SHORTAGES), None)
        if not short:
            return -math.inf, 0
        as_it_ran = self._cold if has_compiled(short) else self._costs
        cache, load = predict(as_it_ran, short.knobs).cache_bytes, load_of(as_it_ran, short.knobs)
        length = None if short.knobs.max_model_len == AUTO or short.predicted else load.limits.length
        return cache, max(
            0, cache + 1 - request_bytes(as_it_ran, load, length, self._problem.workload)
        ) if length else 0

    def _setting_price(self, knobs: Knobs) -> float | None:
        """None for settings that break a rule between knobs."""
        limits = self._problem.setup.limits(knobs)
        changed = [knob for knob in self._values if getattr(knobs, knob.name) != getattr(self._unchanged, knob.name)]
        if not all(knob.allows(self._problem, knobs, limits) for knob in changed):
            return None
        return self._prices.of_settings(knobs, limits, changed)

    def _leanest_limits(self, moves: Callable[[KnobRow], bool] = lambda _: True) -> Knobs:
        """Each knob that `moves` picks is at the value that saves most memory, as far as their rules allow."""
        leanest = self._unchanged
        # Leaving the extensible cache makes no step smaller, and may make the cache smaller.
        for knob in (knob for knob in self._values if knob.shrinks and moves(knob)):
            leaner = (replace(leanest, **{knob.name: value}) for value in reversed(self._values[knob]))
            leanest = next((knobs for knobs in leaner if self._setting_price(knobs) is not None), leanest)
        return leanest

    def leanest(self) -> Knobs:
        """Everything that may be given up, given up, with as much of the card as is permitted."""
        limits = self._leanest_limits()
        sizings = [replace(limits, **{k.name: values[0]}) for k, values in self._values.items() if not k.shrinks]
        shares = (
            sized
            for knobs in (limits, *sizings)
            for sized in memory_shares(self._problem, knobs, load_of(self._costs, knobs))
        )
        return max(shares, key=lambda one: predict(self._costs, one).cache_bytes, default=limits)

    def last_resort(self) -> Knobs | None:
        """The leanest settings that are permitted, unless they have been tried or are certain to fail."""
        problem, costs = self._problem, self._costs
        knobs = self.leanest() if problem.last.diagnosis.stage in NEEDS_MORE_CACHE else self._leanest_limits()
        if problem.may_shorten and problem.known_length and problem.least_length < problem.known_length:
            knobs = replace(knobs, max_model_len=problem.least_length)
        load = load_of(costs, knobs)
        if not (shares := list(memory_shares(problem, self._with_first_share(knobs), load))):
            return None
        if problem.last.diagnosis.stage not in NEEDS_MORE_CACHE:
            need = request_bytes(costs, load, problem.least_length, problem.workload)
            roomy = (one for one in reversed(shares) if sure_cache_bytes(predict(costs, one, load)) >= need)
            knobs = next(roomy, shares[0])
        is_tried = any(self._with_first_share(one.knobs) == self._with_first_share(knobs) for one in problem.history)
        return None if is_tried or self._is_doomed(knobs) else knobs

    def _with_first_share(self, knobs: Knobs) -> Knobs:
        base = self._unchanged
        return replace(
            knobs, utilization=base.utilization, kv_cache_bytes=base.kv_cache_bytes, startup_plan=base.startup_plan
        )

    def best(self) -> Candidate | None:
        last = vars(self._problem.last.knobs)
        kept = {knob.name: last[knob.name] for knob, values in self._values.items() if last[knob.name] in values}
        starts = (
            self._leanest_limits(lambda knob: knob.name != "eager" and self._prices.is_accused(knob)),
            # In eager mode the capture sizes do nothing, so no single change leads from there to the fewest graphs.
            self._leanest_limits(lambda knob: knob.name != "eager"),
            self._leanest_limits(),
            # A cap must stay below its limit, so no single change leads from a lower limit to the cap alone.
            self._leanest_limits(lambda knob: knob.name in NOT_IN_THE_KEY),
            replace(self._unchanged, **kept),
        )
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
        leanest = self._complete(self._with_first_share(self.leanest()))
        return leanest.chance if leanest else 0

    def _descend(self, knobs: Knobs) -> Candidate | None:
        """Changes one knob at a time, until no single change lowers the score."""
        best, settled = self._complete(knobs), None
        while knobs != settled:
            settled = knobs
            for knob, values in self._values.items():
                ladder, now = [getattr(self._unchanged, knob.name), *values], getattr(knobs, knob.name)
                at = ladder.index(now) if now in ladder else 0
                # The ends, and the values nearby: the rest are reached step by step.
                for value in (ladder[0], *ladder[max(0, at - _STRIDE) : at + _STRIDE + 1], ladder[-1]):
                    candidate = self._complete(other := replace(knobs, **{knob.name: value}), best)
                    if candidate and (not best or candidate.score < best.score):
                        knobs, best = other, candidate
        return best

    def _complete(self, knobs: Knobs, to_beat: Candidate | None = None) -> Candidate | None:
        """These knobs with the best headroom and the best context."""
        if knobs not in self._known:
            price = self._setting_price(knobs)
            if price is None or (to_beat and price >= to_beat.score):
                return None
            self._known[knobs] = min(self._completions(knobs, price), key=lambda one: one.score, default=None)
        return self._known[knobs]

    def _completions(self, knobs: Knobs, price: float) -> Iterator[Candidate]:
        """A start that compiles has less cache than the next one, and so more room. Settings must survive both."""
        costs, to_beat, usual_bytes = self._costs, math.inf, 0.0
        cold = load_of(self._cold, knobs)
        warm = load_of(costs, knobs, is_warm=True) if cold.compile_bytes and self._may_be_warm else cold
        load = warm if compile_key(costs.setup, knobs) in costs.warm else cold
        for sized in memory_shares(self._problem, knobs, load, warm):
            later, rises = predict(costs, sized, warm), self._prices.raises_utilization(sized, load)
            usual_bytes = usual_bytes or (0 if rises else later.cache_bytes)
            sized_price = price + self._prices.of_headroom(sized, load, later.cache_bytes, usual_bytes)
            if sized_price >= to_beat and not rises:
                return  # A smaller share only loses more.
            if later.chance <= self._least_chance:
                continue
            compiling = predict(costs, sized, cold) if cold is not warm else later
            for fit in self._contexts(sized, load, compiling, later):
                final = replace(sized, max_model_len=fit.flag_value) if fit.flag_value else sized
                chance = fit.chance * min(later.chance, compiling.chance if fit.compiles else 1)
                if chance > self._least_chance and final not in self._tried:
                    total = sized_price + fit.shortens * self._prices.of_context(fit.length)
                    launches = prices.LAUNCH * fit.compiles + self._launch_price * fit.second_start
                    score = total + launches + self._launch_price * (1 - chance) / chance
                    to_beat = min(to_beat, score)
                    yield Candidate(final, total, chance, score)
            if later.chance > _NEAR_CERTAINTY and not rises:
                return

    def _most_length(self, load: Load) -> int:
        return min(self._problem.wanted_length, load.limits.length or self._problem.wanted_length)

    def price_of(self, working: Attempt) -> float:
        """What a start that works has given up, to compare with a candidate's score."""
        knobs = working.knobs
        load = load_of(self._costs, knobs)
        usual = next(memory_shares(self._problem, self._with_first_share(knobs), load), knobs)
        cache, usual_cache = (predict(self._costs, one, load).cache_bytes for one in (knobs, usual))
        length = int(min(load.limits.length or 1, working.diagnosis.figures.get("final_len", math.inf)))
        price = (self._setting_price(knobs) or 0) + self._prices.of_headroom(knobs, load, cache, usual_cache)
        return price + self._prices.of_context(length)

    def _contexts(self, knobs: Knobs, load: Load, compiling: Prediction, later: Prediction) -> Iterator[_Fit]:
        """The contexts worth trying, given the cache of a start that compiles and that of a later one."""
        problem, costs, least = self._problem, self._costs, self._problem.least_length
        most, for_states = self._most_length(load), self._state_bytes(knobs, load)
        compiles = bool(load.compile_bytes)
        seen = compiling if compiles else later

        def fits(length: int, seen: Prediction) -> float:
            if not costs.setup.shape.caches:
                return 1
            spare = seen.cache_bytes - self._optimism_bytes - request_bytes(costs, load, length, problem.workload)
            # vLLM counts the blocks for states before an extensible cache shrinks.
            spare = min(spare, seen.ceiling_bytes - for_states) if for_states else spare
            # vLLM has said what a cache of that size holds, so only a larger one may be hoped to hold more.
            no_larger = seen.cache_bytes <= self._too_small_bytes + MIB
            return 0 if spare < 0 and no_larger else _holds(spare, seen.spread_bytes)

        whole, whole_later = fits(most, seen), fits(most, later)
        is_auto = knobs.max_model_len == AUTO
        if not is_auto:
            yield _Fit(most, whole, compiles)
            if whole_later > whole:
                yield _Fit(most, whole_later, compiles, second_start=whole_later - whole)
        may_cut = whole < _NEAR_CERTAINTY and problem.may_shorten
        # `auto` finds the exact length, so a guessed one is only for a context that was typed or has been halved.
        if is_auto or (may_cut and problem.may_use_auto and not knobs.fixed_length):
            length = max(least, longest(costs, load, seen.cache_bytes - seen.spread_bytes, most - 1))
            if problem.length_is_typed:
                # It stops only at the model's limit, so a typed length that turns out to fit costs another launch.
                yield _Fit(length, fits(least, seen) - whole, compiles)
            else:
                yield _Fit(length, fits(least, seen), compiles, shortens=1 - whole, flag_value=AUTO)
        elif may_cut and problem.known_length:  # Where the model's limit is not known, any number might be above it.
            # vLLM files its compilations by their context, so a new one is compiled again.
            for margin in _CONTEXT_MARGINS:
                cache = compiling.cache_bytes - margin * compiling.spread_bytes
                length = longest(costs, load, cache, most, problem.workload)
                if length < most and (length := max(least, in_whole_blocks(length))) < most:
                    yield _Fit(length, fits(length, compiling), not knobs.eager, flag_value=length)

    def _state_bytes(self, knobs: Knobs, load: Load) -> float:
        """With full CUDA graphs, a hybrid model needs a block of the cache for every sequence."""
        each = self._costs.state_bytes * bool(load.limits.capture_size and knobs.graph_mode != "PIECEWISE")
        if not each and load.blocks.state_blocks and most_seqs(self._costs.setup, knobs, 0) is not None:
            each = load.blocks.block_bytes
        return load.limits.seqs * each
