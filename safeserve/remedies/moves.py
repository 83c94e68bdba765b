"""Single changes to the knobs. Each returns the knobs unchanged where locks, floors or vLLM's own rules forbid it."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

from safeserve.budget.cache import layout
from safeserve.budget.estimate import CONTEXT_BYTES, MARGIN_BYTES
from safeserve.budget.setup import Setup
from safeserve.diagnosis.stages import OVERRUNS, Stage
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.engine.release import Feature, Sizing
from safeserve.remedies.beliefs import Beliefs
from safeserve.remedies.types import Attempt, Policy
from safeserve.units import GIB, MIB

HIGHEST_UTILIZATION = 0.95
FEWEST_BATCHED_TOKENS = 256
FEWEST_SEQS = 8
SMALLEST_CAPTURE = 8
# Left free when a utilization is computed, for rounding in the log and small changes on the card.
CUSHION_BYTES = 150 * MIB
HOST_RESERVE_BYTES = 8 * GIB
AUTO_LENGTH = "auto"  # among the withdrawn knobs, when only that value was rejected


def _rounded_down(utilization: float) -> float:
    return math.floor(utilization * 1000 + 1e-6) / 1000


class Moves:
    def __init__(
        self,
        setup: Setup,
        asked: Knobs,
        policy: Policy,
        history: Sequence[Attempt],
        withdrawn: frozenset[str] = frozenset(),
    ) -> None:
        self.asked, self.policy, self.history, self.withdrawn = asked, policy, history, withdrawn
        self.last = history[-1]
        self.beliefs = Beliefs(setup, history)
        self.setup = self.beliefs.setup
        self.requests = policy.concurrency or 1
        # With speculation a batch also keeps slots for each sequence's drafts.
        drafts = self.setup.options.speculative_tokens
        self.tokens_per_seq = 2 * (1 + drafts) if drafts else 1

    def may(self, knob: str, permission: str = "") -> bool:
        permitted = not permission or permission in self.policy.allowed
        return permitted and not self.policy.locks(knob) and knob not in self.withdrawn

    @cached_property
    def sparing_typed(self) -> "Moves":
        """The same moves, for a gain that is not worth overriding anything that the user typed."""
        spared = copy(self)
        spared.withdrawn = self.withdrawn | set(Knobs().differences(self.asked))
        return spared

    def is_new(self, knobs: Knobs) -> bool:
        """Whether they differ from every earlier launch in something that bears on how it failed."""
        return not any(self._repeats(knobs, attempt) for attempt in self.history)

    def _repeats(self, knobs: Knobs, attempt: Attempt) -> bool:
        differences, then = set(knobs.differences(attempt.knobs)), attempt.knobs
        if self.setup.limits(knobs).utilization == self.setup.limits(then).utilization:
            differences.discard("utilization")
        # The context sizes nothing, unless a step must take a whole prompt or a media item that fills one.
        sizes_step = self.setup.options.chunked_prefill is False or self.multimodal
        if attempt.diagnosis.stage in (Stage.KV_NONE, Stage.KV_ALLOC) and not sizes_step:
            differences.discard("max_model_len")
        return not differences

    @property
    def overruns(self) -> int:
        """The launches known to have run out of memory after vLLM had sized its cache."""
        return sum(self.beliefs.failures(stage) for stage in OVERRUNS if stage is not Stage.UNKNOWN_OOM)

    # The context.

    @cached_property
    def promised_length(self) -> int | None:
        return next((attempt.served_length for attempt in reversed(self.history) if attempt.served_length), None)

    @property
    def length_is_typed(self) -> bool:
        return self.asked.max_model_len not in (None, AUTO)

    @property
    def may_shorten(self) -> bool:
        return self.may("max_model_len") and not self.promised_length

    @property
    def wanted_length(self) -> int | None:
        return self.promised_length or self.setup.limits(self.asked).length

    @property
    def least_length(self) -> int:
        floor = max(self.policy.min_len, self.setup.options.least_length)
        return min(floor, self.wanted_length or floor) if self.may_shorten else self.wanted_length or floor

    @property
    def most_length(self) -> int:
        """Where the model's own limit is unknown, one that nearly every model allows."""
        return self.wanted_length or max(4096, self.least_length)

    @property
    def may_use_auto(self) -> bool:
        usable = self.setup.release.has(Feature.AUTO_LENGTH) and AUTO_LENGTH not in self.withdrawn
        # Without chunked prefill the batch must hold the whole length, which `auto` decides too late.
        whole_prompts = self.setup.options.chunked_prefill is False
        return usable and self.may_shorten and not self.policy.concurrency and not whole_prompts

    def with_length(self, knobs: Knobs, length: int) -> Knobs:
        as_asked = length == self.setup.limits(self.asked).length and not self.promised_length
        if not self.may("max_model_len") or (as_asked and self.asked.max_model_len != AUTO):
            return replace(knobs, max_model_len=self.asked.max_model_len)
        return replace(knobs, max_model_len=length)

    # Batch limits and graphs.

    def fewer_seqs(self, knobs: Knobs, most: float, floor: int = FEWEST_SEQS) -> Knobs:
        seqs = max(int(most), floor, self.requests, self.setup.options.least_seqs)
        if not self.may("max_num_seqs") or seqs >= self.setup.limits(knobs).seqs:
            return knobs
        return replace(knobs, max_num_seqs=seqs)

    def fewer_tokens(self, knobs: Knobs, most: float) -> Knobs:
        limits, options = self.setup.limits(knobs), self.setup.options
        if not self.may("max_num_batched_tokens") or options.whole_media_items or options.chunked_prefill is False:
            return knobs
        block = max(layout(self.setup, knobs).block_tokens, self.last.diagnosis.figures.get("block_tokens", 0))
        tokens = int(max(most, FEWEST_BATCHED_TOKENS, options.least_batched_tokens, block))
        # A batch must have room for every sequence with its drafts, and for the largest graph that was typed.
        smaller = self.fewer_seqs(knobs, tokens // self.tokens_per_seq)
        if (knobs.max_capture_size or 0) > tokens:
            smaller = self.fewer_graphs(smaller, tokens)
        tokens = max(tokens, self.setup.limits(smaller).seqs * self.tokens_per_seq, smaller.max_capture_size or 0)
        return replace(smaller, max_num_batched_tokens=tokens) if tokens < limits.batched_tokens else knobs

    def fewer_graphs(self, knobs: Knobs, most: int) -> Knobs:
        size = max(most, SMALLEST_CAPTURE, 8 * math.ceil((1 + self.setup.options.speculative_tokens) / 8))
        if not self.may("max_capture_size") or size >= self.setup.limits(knobs).capture_size:
            return knobs
        return replace(knobs, max_capture_size=size)

    def cheaper_graphs(self, knobs: Knobs) -> Knobs:
        usable = self.may("graph_mode") and self.setup.release.has(Feature.GRAPH_MODES)
        if not usable or not self.setup.limits(knobs).capture_size or self.setup.options.optimization_level == 1:
            return knobs
        # Piecewise graphs were the default until full ones joined them.
        both = knobs.graph_mode in ("FULL_AND_PIECEWISE", "FULL") or (
            knobs.graph_mode is None and self.setup.release.number >= (0, 11)
        )
        return replace(knobs, graph_mode="PIECEWISE") if both else knobs

    def eager(self, knobs: Knobs) -> Knobs:
        return replace(knobs, eager=True) if self.may("eager") and not self.setup.cpu else knobs

    # The share of the card.

    def less_memory(self, knobs: Knobs, amount: float) -> Knobs:
        """Give up this many bytes of cache."""
        if knobs.kv_cache_bytes:
            smaller = int(knobs.kv_cache_bytes - amount) // MIB * MIB
            return replace(knobs, kv_cache_bytes=smaller) if self.may("kv_cache_bytes") and smaller > 0 else knobs
        if self.setup.options.fixed_blocks:
            return knobs
        total = self.beliefs.card.total_bytes
        now = self.setup.limits(knobs).utilization * total
        if self.setup.sizing(knobs) is Sizing.EXTENSIBLE:  # Utilization does nothing until it is the tighter limit.
            now = self.beliefs.allowance(knobs)
        return self.at_most(knobs, (now - amount) / total)

    def at_most(self, knobs: Knobs, utilization: float) -> Knobs:
        utilization = _rounded_down(utilization)
        if not self.may("utilization") or not 0 < utilization < self.setup.limits(knobs).utilization:
            return knobs
        return replace(knobs, utilization=utilization)

    @property
    def _free_share(self) -> float:
        card = self.beliefs.card
        return (card.free_bytes - CONTEXT_BYTES - CUSHION_BYTES) / card.total_bytes

    def within_free(self, knobs: Knobs) -> Knobs:
        """Pass vLLM's check of free memory, where it makes one."""
        return self.at_most(knobs, self._free_share) if self.setup.checks_free_memory(knobs) else knobs

    def considerate(self, knobs: Knobs) -> Knobs:
        """Leave room for a new neighbour, a desktop, or the host where it shares its memory with the GPU."""
        card = self.beliefs.card
        reserve = HOST_RESERVE_BYTES if card.unified else GIB if card.desktop else 0
        if self.beliefs.arrived_bytes:
            knobs = self.within_free(knobs)
        if not reserve or knobs.kv_cache_bytes:
            return knobs
        margin = MARGIN_BYTES if self.setup.sizing(knobs) is Sizing.EXTENSIBLE else 0
        return self.at_most(knobs, (card.free_bytes - CONTEXT_BYTES - margin - reserve) / card.total_bytes)

    def more_memory(self, knobs: Knobs) -> Knobs:
        """Take what a dedicated card has to spare, short of any level that has already overrun it."""
        card, granted = self.beliefs.card, "more-memory" in self.policy.allowed
        spare = -self.beliefs.deficit(knobs) - CUSHION_BYTES
        if self.setup.options.fixed_blocks or card.desktop or card.unified:
            return knobs
        if knobs.kv_cache_bytes:
            return self._more_bytes(knobs, spare if self.setup.card and self.beliefs.weights(knobs) else 0)
        now = self.setup.limits(knobs).utilization
        typed = self.setup.limits(self.asked).utilization
        # Taking back what a remedy gave up needs no permission; going beyond what was asked does.
        beyond = (card.dedicated and (granted or not self.asked.utilization)) or (granted and card.dedicated is None)
        ceilings = [max(typed, HIGHEST_UTILIZATION) if beyond else typed]
        ceilings.append(now + spare / card.total_bytes)
        if self.setup.checks_free_memory(knobs):
            ceilings.append(self._free_share)
        for attempt in self.history:
            if attempt.diagnosis.stage in OVERRUNS:
                lightened = attempt.diagnosis.stage in (Stage.GRAPH_CAPTURE, Stage.WARMUP)
                ceilings.append(self.setup.limits(attempt.knobs).utilization if lightened else now)
        raised = _rounded_down(min(ceilings))
        if not self.may("utilization") or raised < now + 0.003:
            return knobs
        return replace(knobs, utilization=self.asked.utilization if raised == typed else raised)

    def take_back(self, knobs: Knobs, amount: float) -> Knobs:
        """Undo part of a cut that has starved the cache, up to the utilization that overran."""
        overran = [a.knobs for a in self.history if a.diagnosis.stage in OVERRUNS]
        if not (overran and knobs.utilization and amount > 0) or knobs.kv_cache_bytes or not self.may("utilization"):
            return knobs
        raised = _rounded_down(knobs.utilization + amount / self.beliefs.card.total_bytes + 0.001)
        ceiling = min(self.setup.limits(failed).utilization for failed in [self.asked, *overran])
        return replace(knobs, utilization=min(raised, ceiling)) if raised <= ceiling + 0.005 else knobs

    def _more_bytes(self, knobs: Knobs, spare: float) -> Knobs:
        assert knobs.kv_cache_bytes
        most = knobs.kv_cache_bytes + spare - GIB / 2
        if "more-memory" not in self.policy.allowed:
            most = min(most, self.asked.kv_cache_bytes or knobs.kv_cache_bytes)
        enough = 1.02 * self.beliefs.need(knobs, self.wanted_length or self.least_length, self.requests) + MIB
        larger = int(min(most, enough)) // MIB * MIB
        overran = any(attempt.diagnosis.stage in (Stage.KV_ALLOC, Stage.SERVING) for attempt in self.history)
        usable = self.may("kv_cache_bytes") and larger > knobs.kv_cache_bytes and not overran
        return replace(knobs, kv_cache_bytes=larger) if usable else knobs

    # What the user must allow.

    def fp8_cache(self, knobs: Knobs) -> Knobs:
        usable = self.may("kv_cache_dtype", "kv-fp8") and not knobs.kv_cache_dtype and not self.setup.shape.fp8_cache
        return replace(knobs, kv_cache_dtype="fp8") if usable else knobs

    @property
    def multimodal(self) -> bool:
        logged = any("encoder_tokens" in a.diagnosis.figures or a.diagnosis.part == "encoder" for a in self.history)
        return logged or bool(self.setup.shape.vision)

    def text_only(self, knobs: Knobs) -> Knobs:
        return replace(knobs, text_only=True) if self.may("text_only", "text-only") and self.multimodal else knobs

    def less_media(self, knobs: Knobs) -> Knobs:
        usable = self.may("media_limit", "less-media") and self.multimodal and not knobs.text_only
        return replace(knobs, media_limit=1) if usable and knobs.media_limit not in (0, 1) else knobs

    def more_gpus(self, knobs: Knobs) -> Knobs:
        """The next tensor-parallel size that the heads divide into. Without NVML, vLLM counts the GPUs."""
        card, shape, now = self.beliefs.card, self.setup.shape, knobs.tensor_parallel
        most = card.usable_count * now // self.setup.ranks(knobs) if card.measured else min(8, 2 * now)
        sizes = [size for size in range(now + 1, most + 1) if shape.splits_over(size)]
        return replace(knobs, tensor_parallel=sizes[0]) if sizes and self.may("tensor_parallel", "more-gpus") else knobs

    def offload(self, knobs: Knobs, amount: float) -> Knobs:
        gib = math.ceil((knobs.cpu_offload_gb or 0) + amount / GIB)
        room = self.beliefs.weights(knobs)
        usable = (
            self.may("cpu_offload_gb", "cpu-offload")
            and amount > 0
            and (amount < room if room else gib * GIB <= 4 * self.beliefs.card.total_bytes)
        )
        return replace(knobs, cpu_offload_gb=float(gib)) if usable else knobs
