"""What memory will do under other settings: the budget's estimates, corrected by every figure logged so far."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from safeserve.budget import cache as cache_layout
from safeserve.budget.estimate import (
    CONTEXT_BYTES,
    allowance,
    fixed_cache_bytes,
    graphs_are_budgeted,
    most_cache_bytes,
    overhead,
    unmodelled,
)
from safeserve.budget.setup import Card, Setup
from safeserve.budget.weights import weight_bytes
from safeserve.diagnosis.stages import SHORTAGES, Stage
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Sizing
from safeserve.remedies.evidence import (
    NEIGHBOUR_BYTES,
    card_at_failure,
    card_at_start,
    free_in_log,
    informed,
    last_to_log,
)
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB

# Only for turning bytes into a utilization when neither NVML nor the log gives the card's size.
_TYPICAL_CARD_BYTES = 24 * GIB
# An extensible cache caps PyTorch's allocator this far short of what is free.
_ALLOCATOR_RESERVE_BYTES = GIB // 2


class Beliefs:
    def __init__(self, setup: Setup, history: Sequence[Attempt]) -> None:
        self.history = history
        self.setup = informed(setup, history)
        measured = self.setup.card
        # The card at its most crowded, which must be survived, and as vLLM will find it when it sizes its cache.
        self.card = self._card_now()
        self.sizing_card = card_at_start(self.setup, self.card, history[-1]) if history else self.card
        if measured and history and history[-1].card and self.card.measured:
            change = measured.free_bytes - history[-1].card.free_bytes
            self.sizing_card = replace(self.card, free_bytes=self.sizing_card.free_bytes + change)
        if self.card.measured or last_to_log(self.history, "total_bytes"):
            self.setup = replace(self.setup, card=self.card)

    def _card_now(self) -> Card:
        card, stated = self.setup.card, last_to_log(self.history, "total_bytes")
        total = int(stated.diagnosis.figures["total_bytes"]) if stated else None
        if not card or (total and abs(total - card.total_bytes) > 0.05 * total):
            total = total or self._inferred_total()
            card = Card("", total, total, measured=False)
        seen = next((attempt for attempt in reversed(self.history) if free_in_log(attempt) is not None), None)
        if seen and not (card.measured and seen.card and card.free_bytes > seen.card.free_bytes + NEIGHBOUR_BYTES):
            free = int(min(card.free_bytes, free_in_log(seen) or 0))
            crowded = free < card.free_bytes - NEIGHBOUR_BYTES
            card = replace(card, free_bytes=free, dedicated=False if crowded else card.dedicated)
        return card

    def _inferred_total(self) -> int:
        attempt = next((a for a in reversed(self.history) if a.diagnosis.figures.get("available_kv_bytes")), None)
        if not attempt or attempt.knobs.kv_cache_bytes or not self.weights(attempt.knobs):
            return _TYPICAL_CARD_BYTES
        costs, figures = overhead(self.setup, attempt.knobs), attempt.diagnosis.figures
        used = self.weights(attempt.knobs) + figures["available_kv_bytes"] + costs.activation + costs.non_torch
        return max(GIB, int(used / self.setup.limits(attempt.knobs).utilization))

    def weights(self, knobs: Knobs) -> float:
        """Zero when neither the model nor the log tells."""
        model, attempt = self.setup.model, last_to_log(self.history, "weights_bytes")
        if not attempt:
            return weight_bytes(self.setup, knobs, model) if model else 0
        measured, then = attempt.diagnosis.figures["weights_bytes"], attempt.knobs
        if model:
            return measured + weight_bytes(self.setup, knobs, model) - weight_bytes(self.setup, then, model)
        whole = (measured + (then.cpu_offload_gb or 0) * GIB) * then.tensor_parallel / knobs.tensor_parallel
        return max(1, whole - (knobs.cpu_offload_gb or 0) * GIB)

    # The cache.

    @cached_property
    def _need_scale(self) -> float | None:
        """What a request really needs, against what the layout says. None if neither is known."""
        for attempt in reversed(self.history):
            figures = attempt.diagnosis.figures
            length, needed = figures.get("max_model_len"), figures.get("needed_kv_bytes")
            cache = figures.get("kv_cache_bytes") or figures.get("available_kv_bytes", 0)
            if figures.get("estimated_max_model_len") and cache > 0 and (not needed or needed < GIB):
                length, needed = figures["estimated_max_model_len"], cache  # more digits than two decimals of a GiB
            elif not needed and figures.get("max_concurrency") and cache > 0:
                length, needed = figures.get("final_len"), cache / figures["max_concurrency"]
            if length and needed:
                scale = needed / cache_layout.layout(self.setup, attempt.knobs).request_bytes(int(length))
                return 1 if self.setup.model and abs(scale - 1) < 0.02 else scale
        return 1 if self.setup.model else None

    @property
    def knows_need(self) -> bool:
        return self._need_scale is not None or self.history[-1].diagnosis.stage in SHORTAGES

    def need(self, knobs: Knobs, length: int, requests: int = 1) -> float:
        blocks = cache_layout.layout(self.setup, knobs)
        return (requests * blocks.request_bytes(length) + blocks.block_bytes) * (self._need_scale or 1)

    def longest(self, knobs: Knobs, cache: float, most: int, requests: int = 1) -> int:
        return cache_layout.layout(self.setup, knobs).longest(cache / (self._need_scale or 1), most, requests)

    @cached_property
    def _measurement(self) -> tuple[Attempt, float] | None:
        """The latest attempt that shows its final cache size, with that size."""
        for attempt in reversed(self.history):
            if not attempt.predicted and (cache := self._final_cache(attempt)) is not None:
                return attempt, cache
        return None

    @property
    def cache_is_measured(self) -> bool:
        return self._measurement is not None

    def _final_cache(self, attempt: Attempt) -> float | None:
        figures, knobs, stage = attempt.diagnosis.figures, attempt.knobs, attempt.diagnosis.stage
        if figures.get("kv_cache_bytes"):
            return figures["kv_cache_bytes"]
        cache = figures.get("available_kv_bytes")
        if cache is None and figures.get("max_concurrency") and self._need_scale and "final_len" in figures:
            return figures["max_concurrency"] * self.need(knobs, int(figures["final_len"]))
        if cache is None and stage is Stage.KV_TOO_SMALL:
            length = figures.get("estimated_max_model_len") or figures.get("max_model_len", 8192) / 2
            cache = self.need(knobs, int(length))
        elif cache is None and stage is Stage.KV_NONE:
            cache = min(-GIB / 2 * self.failures(stage), self._estimated_cache(knobs) or 0)
        final = "after_capture" in figures and stage is Stage.KV_TOO_SMALL
        if cache is not None and self.setup.sizing(knobs) is Sizing.EXTENSIBLE and not final:
            # Before capture the figure is only a ceiling: the margin and the graphs are still to come off.
            requested = self.setup.limits(knobs).utilization * self.card.total_bytes
            cache -= (
                requested - self.allowance(knobs, card_at_start(self.setup, self.card, attempt)) + self.graphs(knobs)
            )
        return min(cache, 0) if cache is not None and stage is Stage.KV_NONE else cache

    def allowance(self, knobs: Knobs, card: Card | None = None) -> float:
        return allowance(self.setup, knobs, card or self.sizing_card, self.activation(knobs))

    def _estimated_cache(self, knobs: Knobs) -> float | None:
        if not (self.setup.card and self.weights(knobs)):
            return None
        return self.allowance(knobs) - self.weights(knobs) - self._set_aside(knobs) - self._non_torch(knobs)

    def cache(self, knobs: Knobs, hopeful: bool = False) -> float | None:
        """The cache that these settings are likely to give or, if `hopeful`, the most that they might."""
        if fixed := fixed_cache_bytes(self.setup, knobs):
            return fixed
        if not self._measurement or self._measurement[0].knobs.kv_cache_bytes:
            if hopeful and self.setup.card and self.setup.model and not unmodelled(self.setup, knobs):
                return most_cache_bytes(self.setup, knobs, self.card)
            estimated = self._estimated_cache(knobs)
            return estimated + self._set_aside(knobs) if hopeful and estimated is not None else estimated
        cache, room_then = self._measurement[1], self._room_when_measured
        return cache + self.allowance(knobs) - self.weights(knobs) - room_then + self._reclaimed(knobs, hopeful)

    def unproved_saving(self, knobs: Knobs) -> float:
        """The part of `cache` that rests on an estimate of what smaller limits save."""
        if not self._measurement or knobs.kv_cache_bytes or self._measurement[0].knobs.kv_cache_bytes:
            return 0
        return max(0, self._reclaimed(knobs, hopeful=False))

    @cached_property
    def _room_when_measured(self) -> float:
        """What the cache and the overhead shared then."""
        assert self._measurement
        attempt = self._measurement[0]
        card = card_at_start(self.setup, self.card, attempt)
        return self.allowance(attempt.knobs, card) - self.weights(attempt.knobs)

    def _reclaimed(self, knobs: Knobs, hopeful: bool) -> float:
        assert self._measurement
        then, cache, room_then = self._measurement[0].knobs, self._measurement[1], self._room_when_measured
        expected = self._set_aside(then)
        measured = room_then - cache if self.setup.card and self.weights(then) else 2 * expected + GIB / 2
        shrinkage = 1 - self._elastic(knobs) / max(1, self._elastic(then))
        if shrinkage < 0:  # Settings that were cut are being put back.
            return min(expected - self._set_aside(knobs), self._elastic(then) - self._elastic(knobs))
        if self.cuts_saved_nothing and knobs.eager == then.eager:
            return self._budgeted_graphs(then) - self._budgeted_graphs(knobs)
        most = max(0, measured) * (max(shrinkage, 0.9) if knobs.eager and not then.eager else shrinkage)
        # Overhead beyond the estimate may or may not be of the kind that shrinks.
        surplus = max(0, measured - expected - self._non_torch(then)) if self.setup.card else 0
        # Whether compiling set the peak is never logged, so eager mode is not counted on to lower it.
        compiled = self.activation(replace(knobs, eager=then.eager)) + self._budgeted_graphs(knobs)
        share = 0.3 if sum(map(self.failures, SHORTAGES)) < 2 else 0
        return most if hopeful else min(most, 0.8 * (expected - compiled) + share * surplus * shrinkage)

    @cached_property
    def cuts_saved_nothing(self) -> bool:
        """Whether both batch limits fell and the peak did not, as when compiling sets it."""
        logged = [attempt for attempt in self.history if "available_kv_bytes" in attempt.diagnosis.figures]
        if len(logged) < 2 or any(attempt.knobs.kv_cache_bytes for attempt in logged[-2:]):
            return False
        before, after = (self.setup.limits(attempt.knobs) for attempt in logged[-2:])
        was, now = map(self._peak_and_libraries, logged[-2:])
        return after.seqs < before.seqs and after.batched_tokens < before.batched_tokens and abs(was - now) < 40 * MIB

    def _peak_and_libraries(self, attempt: Attempt) -> float:
        knobs = attempt.knobs
        graphs = 0 if self.setup.sizing(knobs) is Sizing.EXTENSIBLE else self._budgeted_graphs(knobs)
        requested = self.setup.limits(knobs).utilization * self.card.total_bytes
        return requested - self.weights(knobs) - graphs - attempt.diagnosis.figures["available_kv_bytes"]

    # What else takes memory.

    def failures(self, stage: Stage) -> int:
        return sum(attempt.diagnosis.stage is stage and not attempt.predicted for attempt in self.history)

    def _non_torch(self, knobs: Knobs) -> float:
        return overhead(self.setup, knobs).non_torch

    def _budgeted_graphs(self, knobs: Knobs) -> float:
        if not graphs_are_budgeted(self.setup, knobs):
            return 0
        if self.setup.sizing(knobs) is Sizing.EXTENSIBLE:
            return self.graphs(knobs)
        scale = 1.0
        if attempt := last_to_log(self.history, "estimated_graph_bytes"):
            scale = attempt.diagnosis.figures["estimated_graph_bytes"] / self._nominal_graphs(attempt.knobs)
        elif attempt := last_to_log(self.history, "equivalent_utilization"):
            figures = attempt.diagnosis.figures
            estimate = (figures["utilization"] - figures["equivalent_utilization"]) * self.card.total_bytes
            scale = estimate / self._nominal_graphs(attempt.knobs)
        return scale * overhead(self.setup, knobs).graphs

    def _nominal_graphs(self, knobs: Knobs) -> float:
        return max(MIB, overhead(self.setup, knobs).graphs)

    def _set_aside(self, knobs: Knobs) -> float:
        """What vLLM keeps out of the cache for activations and graphs."""
        return self.activation(knobs) + self._budgeted_graphs(knobs)

    def _elastic(self, knobs: Knobs) -> float:
        """The part of that which follows the batch limits and capture sizes."""
        costs = overhead(self.setup, knobs)
        return max(costs.forward, costs.sampler, costs.encoder) + self._budgeted_graphs(knobs)

    def activation(self, knobs: Knobs) -> float:
        """The peak of the profile run."""
        return max(overhead(self.setup, knobs).activation, self._learnt_peak(knobs, self._profile_peaks))

    def _learnt_peak(self, knobs: Knobs, peaks: list[tuple[Attempt, float]]) -> float:
        def driver(attempt: Attempt, settings: Knobs) -> float:
            limits = self.setup.limits(settings)
            return limits.seqs if attempt.diagnosis.part == "sampler" else limits.batched_tokens

        return max((peak * driver(failed, knobs) / driver(failed, failed.knobs) for failed, peak in peaks), default=0)

    def _missing(self, attempt: Attempt) -> float:
        """How much more a failed step needed: what it was refused, and a guess at the allocations still to come."""
        figures = attempt.diagnosis.figures
        tried = figures.get("tried_bytes", GIB)
        repeats = sum(other.diagnosis.stage is attempt.diagnosis.stage for other in self.history)
        return max(0, tried - figures.get("free_bytes", 0)) + max(tried / 4, 300 * MIB) * 2.0 ** (repeats - 1)

    def _beside_weights(self, knobs: Knobs, card: Card) -> float:
        if not self.weights(knobs):
            return 2 * overhead(self.setup, knobs).activation
        return max(0, card.free_bytes - CONTEXT_BYTES - self.weights(knobs) - self._non_torch(knobs))

    @cached_property
    def _profile_peaks(self) -> list[tuple[Attempt, float]]:
        # A later profile run that passed has been measured, which beats anything deduced from a failure.
        passed = [at for at, attempt in enumerate(self.history) if "available_kv_bytes" in attempt.diagnosis.figures]
        return [
            (attempt, self._beside_weights(attempt.knobs, card_at_failure(self.card, attempt)) + self._missing(attempt))
            for attempt in self.history[max(passed, default=0) :]
            if attempt.diagnosis.stage is Stage.PROFILE
        ]

    @cached_property
    def _live_peaks(self) -> list[tuple[Attempt, float]]:
        peaks = []
        for attempt in self.history:
            stage, card = attempt.diagnosis.stage, card_at_failure(self.card, attempt)
            if stage is Stage.WARMUP and self.setup.sizing(attempt.knobs) is Sizing.EXTENSIBLE:
                peaks.append((attempt, self._beside_weights(attempt.knobs, card) + self._missing(attempt)))
            elif stage in (Stage.WARMUP, Stage.SERVING):
                room = self._beside_cache(
                    attempt.knobs, card, card_at_start(self.setup, self.card, attempt)
                ) - self.graphs(attempt.knobs)
                peaks.append((attempt, max(0, room) + self._missing(attempt)))
        return peaks

    def peak(self, knobs: Knobs) -> float:
        """The most that a step takes once the cache exists."""
        return max(self.activation(knobs), self._learnt_peak(knobs, self._live_peaks))

    def graphs(self, knobs: Knobs) -> float:
        return self._graph_scale * overhead(self.setup, knobs).graphs

    @cached_property
    def _graph_scale(self) -> float:
        for attempt in reversed(self.history):
            figures, knobs = attempt.diagnosis.figures, attempt.knobs
            if attempt.diagnosis.stage is Stage.GRAPH_CAPTURE:
                room = max(self.capture_room(attempt), figures.get("private_pool_bytes", 0))
                done = figures.get("graphs_captured", 0) / max(1, figures.get("graphs_planned", 1)) if room else 0
                # Without a progress bar, all that is known is that the graphs outgrew the room.
                whole = room / done if 0 < done < 1 else 1.5 * room + self._missing(attempt)
                return max(1, 1.05 * whole / self._nominal_graphs(knobs))
            if figures.get("graph_bytes", 0) > 0:
                return figures["graph_bytes"] / self._nominal_graphs(knobs)
        return 1

    def capture_room(self, attempt: Attempt) -> float:
        knobs, card = attempt.knobs, card_at_failure(self.card, attempt)
        if self.setup.sizing(knobs) is Sizing.EXTENSIBLE or attempt.diagnosis.part == "trial":
            return self._beside_weights(knobs, card)
        return max(0, self._beside_cache(knobs, card, card_at_start(self.setup, self.card, attempt)))

    def _beside_cache(self, knobs: Knobs, card: Card, sized_on: Card) -> float:
        """What is free once the cache exists, before any graph or step."""
        if fixed := fixed_cache_bytes(self.setup, knobs):
            return self._beside_weights(knobs, card) - fixed if self.weights(knobs) else self.activation(knobs)
        return card.free_bytes - CONTEXT_BYTES - self.allowance(knobs, sized_on) + self._set_aside(knobs)

    @property
    def arrived_bytes(self) -> int:
        """What other processes took after vLLM had sized its cache."""
        taken = self.sizing_card.free_bytes - self.card.free_bytes
        return taken if taken > NEIGHBOUR_BYTES // 2 else 0

    def deficit(self, knobs: Knobs) -> float:
        """By how much the cache, the graphs and the largest step overrun the card. Negative when they fit."""
        capped = self.setup.sizing(knobs) is Sizing.EXTENSIBLE and self.failures(Stage.SERVING)
        out_of_reach = _ALLOCATOR_RESERVE_BYTES if capped else 0
        room, peak = self._beside_cache(knobs, self.card, self.sizing_card), self.peak(knobs)
        if not fixed_cache_bytes(self.setup, knobs):
            # What compiling may have added to the profiled peak cannot be counted on as room for a larger step.
            costs = overhead(self.setup, knobs)
            doubtful = max(0, costs.compile - max(costs.forward, costs.sampler, costs.encoder))
            peak = max(peak, self._learnt_peak(knobs, self._live_peaks) + doubtful / 2)
        return out_of_reach + self.graphs(knobs) + peak - room
