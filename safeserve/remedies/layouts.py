"""How many of a card, in which parallel layout, hold a model with its context and workload. Memory is all it judges."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from safeserve.budget.cache import layout, most_seqs
from safeserve.budget.cards import CARDS_IN_A_NODE
from safeserve.budget.estimate import estimate, shrinkage_bytes, unmodelled
from safeserve.budget.setup import Card, Setup
from safeserve.engine.knobs import Knobs
from safeserve.remedies.ceilings import footprint_bytes, within_ceilings
from safeserve.remedies.dead_ends import USEFUL_LENGTH
from safeserve.remedies.types import Policy

_COUNTS = (1, 2, 4, 8, 16)
_CONTEXT_MULTIPLE = 1024  # A shortened context is offered as a round number.
_PARALLEL_FLAGS = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")


@dataclass(frozen=True)
class Layout:
    setup: Setup  # with the card, and the pipeline and data-parallel sizes
    knobs: Knobs
    length: int
    typical_concurrency: float
    verdict: Literal["fits", "uncertain"]

    @property
    def card(self) -> Card:
        assert self.setup.card
        return self.setup.card

    @property
    def count(self) -> int:
        return self.setup.ranks(self.knobs)


def _splits(setup: Setup, asked: Knobs, count: int) -> Iterator[tuple[int, int, int]]:
    """Tensor, pipeline and data-parallel sizes, simplest first. None is below what was typed."""
    options = setup.options
    # Tensor parallelism needs a node's fast links, so more cards take pipeline stages or replicas.
    for tensor in range(min(count, CARDS_IN_A_NODE), asked.tensor_parallel - 1, -1):
        if count % tensor == 0 and setup.shape.splits_over(tensor):
            rest = count // tensor
            for data in (size for size in range(rest, options.data_parallel - 1, -1) if rest % size == 0):
                if options.pipeline_parallel <= rest // data <= setup.shape.layers:
                    yield tensor, rest // data, data


def _judged(setup: Setup, asked: Knobs, policy: Policy) -> Layout | None:
    knobs = within_ceilings(setup, asked, policy).knobs
    budget, wanted, workload = estimate(setup, knobs), setup.limits(knobs).length, policy.workload(setup)
    if not (budget and wanted):
        return None
    pinned = knobs.kv_cache_bytes
    if pinned and setup.card and footprint_bytes(setup, knobs, pinned) > setup.card.free_bytes:
        return None
    blocks = layout(setup, knobs)
    least = wanted if asked.fixed_length else min(wanted, max(USEFUL_LENGTH, policy.least_length))
    surely, likely = (
        blocks.longest(one, wanted, workload) for one in (budget.kv_cache_bytes_low, budget.kv_cache_bytes)
    )
    if likely < least or budget.kv_cache_bytes < 0:
        return None
    length = wanted if surely == wanted else max(least, surely - surely % _CONTEXT_MULTIPLE)
    if length < wanted:
        knobs = replace(knobs, max_model_len=length)
    most = most_seqs(setup, knobs, budget.kv_cache_bytes_low + shrinkage_bytes(setup, knobs, budget))
    if most is not None and most < setup.limits(knobs).seqs:
        knobs = replace(knobs, max_num_seqs=max(most, workload.requests))
    held = setup.options.data_parallel * blocks.concurrency(budget.kv_cache_bytes, workload.length_within(length))
    is_sure = surely >= least and budget.kv_cache_bytes_low >= 0 and not unmodelled(setup, knobs)
    return Layout(setup, knobs, length, round(held, 1), "fits" if is_sure else "uncertain")


def _on_one_kind(setup: Setup, asked: Knobs, policy: Policy, card: Card) -> Iterator[Layout]:
    """The fewest cards that are likely to do, and, if that is a close call, the fewest that surely do."""
    has_offered = False
    for count in sorted({*_COUNTS, setup.ranks(asked)}) if not card.unified else (1,):
        found = []
        for tensor, pipeline, data in _splits(setup, asked, count):
            typed = (asked.tensor_parallel, setup.options.pipeline_parallel, setup.options.data_parallel)
            sizes = zip(_PARALLEL_FLAGS, typed, (tensor, pipeline, data), strict=True)
            if any(policy.locks_flag(flag) and old != new for flag, old, new in sizes):
                continue
            options = replace(setup.options, pipeline_parallel=pipeline, data_parallel=data)
            split = replace(setup, card=card, options=options)
            found.append(_judged(split, replace(asked, tensor_parallel=tensor), policy))
        best = min(filter(None, found), key=lambda one: one.verdict != "fits", default=None)
        if best and (best.verdict == "fits" or not has_offered):
            has_offered = True
            yield best
            if best.verdict == "fits" or unmodelled(best.setup, best.knobs):
                return


def layouts(setup: Setup, asked: Knobs, policy: Policy, cards: Iterable[Card]) -> list[Layout]:
    """Fewest GPUs first; among equals, sure fits before close calls, and smaller cards before larger."""
    found = (one for card in cards for one in _on_one_kind(setup, asked, policy, card)) if setup.model else ()
    return sorted(found, key=lambda one: (one.count, one.verdict != "fits", one.card.total_bytes))
