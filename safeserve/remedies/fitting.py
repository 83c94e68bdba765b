"""Making the cache and the context agree, giving up as little as possible. Every remedy looks ahead through here."""

from collections.abc import Iterator
from dataclasses import replace

from safeserve.budget.estimate import VARIATION_BYTES
from safeserve.diagnosis.stages import SHORTAGES
from safeserve.engine.knobs import AUTO, Knobs
from safeserve.engine.release import Sizing
from safeserve.remedies.moves import FEWEST_BATCHED_TOKENS, FEWEST_SEQS, SMALLEST_CAPTURE, Moves
from safeserve.units import GIB, MIB

# Batched tokens, sequences and the largest graph. The first are vLLM's own defaults on a small card.
_ORDINARY = (2048, 256, 512)
_MODEST = (1024, 128, 128)
_LEAN = (512, 32, 32)
_LEANEST = (FEWEST_BATCHED_TOKENS, FEWEST_SEQS, SMALLEST_CAPTURE)
_LARGEST_OVERHEAD_SHARE = 0.12  # of a card; public logs show up to a tenth


def _trim(moves: Moves, knobs: Knobs, level: tuple[int, int, int]) -> Knobs:
    tokens, seqs, graphs = level
    return moves.fewer_graphs(moves.fewer_tokens(moves.fewer_seqs(knobs, seqs), tokens), graphs)


def _rungs(moves: Moves, knobs: Knobs, levels: tuple[tuple[int, int, int], ...]) -> Iterator[Knobs]:
    yield knobs
    yield _trim(moves, knobs, _ORDINARY)
    for level in (_ORDINARY, *levels):
        yield moves.more_memory(_trim(moves, knobs, level))


def _with_permissions(moves: Moves, knobs: Knobs, length: int) -> Iterator[Knobs]:
    """The opt-in changes, adding up."""
    while (wider := moves.more_gpus(knobs)) != knobs:
        yield (knobs := wider)
        if not moves.beliefs.card.measured:
            break
    yield (knobs := moves.text_only(knobs))
    yield (knobs := moves.fp8_cache(knobs))
    short = moves.beliefs.need(knobs, length, moves.requests) - (moves.beliefs.cache(knobs) or 0)
    if short > 0 and not knobs.kv_cache_bytes:
        yield moves.offload(knobs, short + GIB / 2)


def trimmed(moves: Moves, knobs: Knobs) -> Knobs:
    return _trim(moves, knobs, _LEANEST)


def leanest(moves: Moves, knobs: Knobs) -> Knobs:
    """Everything that may be given up, given up."""
    *_, permitted = _with_permissions(moves, _trim(moves, knobs, _LEANEST), moves.least_length)
    return moves.more_memory(moves.eager(permitted))


def _cache(moves: Moves, knobs: Knobs, hopeful: bool = False) -> float:
    cache = moves.beliefs.cache(knobs, hopeful) or 0
    if hopeful or knobs.kv_cache_bytes:
        return cache
    if not moves.beliefs.cache_is_measured:
        return cache - 0.3 * VARIATION_BYTES
    # Logged sizes are rounded, and an extensible cache's first figure leaves the graphs to be guessed.
    guessed = moves.setup.sizing(knobs) is Sizing.EXTENSIBLE and "graph_bytes" not in moves.last.diagnosis.figures
    return cache - (200 if guessed else 24 * len(moves.history)) * MIB


def holds(moves: Moves, knobs: Knobs, length: int, hopeful: bool = False) -> bool:
    return _cache(moves, knobs, hopeful) >= moves.beliefs.need(knobs, length, moves.requests)


def _needed_only(moves: Moves, start: Knobs, knobs: Knobs, length: int) -> Knobs:
    """Put back each cut that the context turns out not to need."""
    for knob in ("max_capture_size", "max_num_batched_tokens", "max_num_seqs"):
        restored = replace(knobs, **{knob: getattr(start, knob)})
        limits = moves.setup.limits(restored)
        seqs = restored.max_num_seqs or moves.setup.limits(start).seqs
        legal = limits.batched_tokens >= max(seqs * moves.tokens_per_seq, restored.max_capture_size or 0)
        no_tighter = moves.beliefs.deficit(restored) <= max(0, moves.beliefs.deficit(knobs))
        if legal and no_tighter and holds(moves, restored, length):
            knobs = restored
    return knobs


def _overhead_might_cover(moves: Moves, knobs: Knobs, length: int) -> bool:
    """Where the card's size is unknown, so is how much the overhead took. That is worth one early launch to learn."""
    if moves.setup.card or moves.setup.cpu or knobs.kv_cache_bytes or len(moves.history) > 2:
        return False
    gap = moves.beliefs.need(knobs, length, moves.requests) - _cache(moves, knobs)
    return gap < _LARGEST_OVERHEAD_SHARE * moves.beliefs.card.total_bytes and not moves.beliefs.cuts_saved_nothing


def _keep(moves: Moves, start: Knobs, length: int, last_resort: bool) -> Iterator[Knobs]:
    """Ways to hold `length`, cheapest first: those likely to work, then those that only might."""
    rungs = list(_rungs(moves, start, (_MODEST, _LEAN, _LEANEST)))
    permitted = [rung for wider in _with_permissions(moves, start, length) for rung in _rungs(moves, wider, (_MODEST,))]
    *_, everything = _with_permissions(moves, rungs[-1], length)
    yield from (_needed_only(moves, start, knobs, length) for knobs in rungs + permitted if holds(moves, knobs, length))
    if _overhead_might_cover(moves, start, length) or holds(moves, everything, length, hopeful=True):
        yield everything
    for knobs in (start, rungs[-1]) if moves.last.diagnosis.stage in SHORTAGES else rungs[-1:]:
        short = moves.beliefs.need(knobs, length, moves.requests) - _cache(moves, knobs)
        if (raised := moves.take_back(knobs, short + moves.beliefs.unproved_saving(knobs))) != knobs:
            yield raised
    eager = [moves.eager(rung) for rung in _rungs(moves, start, (_MODEST, _LEAN))] + [leanest(moves, start)]
    yield from (moves.more_memory(knobs) for knobs in eager if holds(moves, moves.more_memory(knobs), length))
    if last_resort and holds(moves, eager[-1], length, hopeful=True):
        yield eager[-1]


def _shortened(moves: Moves, knobs: Knobs) -> Knobs:
    """The knobs with the longest context that fits them."""
    wanted = moves.most_length
    cache = _cache(moves, knobs) - 0.8 * moves.beliefs.unproved_saving(knobs)
    # `auto` stops at the model's limit, so it would overshoot a typed length that turned out to fit.
    if moves.may_use_auto and not (moves.length_is_typed and holds(moves, knobs, wanted, hopeful=True)):
        return replace(knobs, max_model_len=AUTO)
    length = moves.beliefs.longest(knobs, cache, wanted, moves.requests)
    if length < wanted:
        length -= length % (256 if length > 16384 else 64)
    return moves.with_length(knobs, max(length, moves.least_length))


def _shorten(moves: Moves, start: Knobs, typed: bool) -> Iterator[Knobs]:
    least = moves.least_length
    wanted = moves.most_length

    def context(knobs: Knobs) -> int:
        return moves.beliefs.longest(knobs, _cache(moves, knobs), wanted, moves.requests)

    # A cache too small for one request has no use for a large batch, so a cut is made if it buys enough context.
    for level, gain in ((_ORDINARY, 1.05), (_MODEST, 1.05 if typed else 1.15), (_LEAN, 1.1 if typed else 1.25)):
        leaner = moves.more_memory(_trim(moves if typed else moves.sparing_typed, start, level))
        if moves.setup.model and context(leaner) >= gain * context(start):
            start = leaner
    for knobs in _keep(moves, start, least, last_resort=True):
        yield (fitted := _shortened(moves, knobs))
        if fitted.max_model_len != AUTO:
            yield moves.with_length(knobs, least)


def _before_shortages(moves: Moves, knobs: Knobs) -> Knobs:
    """Undo the cuts made for the cache alone: with a new measurement, fewer may be needed."""
    for attempt in reversed(moves.history):
        if attempt.diagnosis.stage not in SHORTAGES:
            break
        knobs = attempt.knobs
    return knobs


def _candidates(moves: Moves, knobs: Knobs) -> Iterator[Knobs]:
    wanted, short = moves.wanted_length, moves.last.diagnosis.stage in SHORTAGES
    overshot = moves.last.diagnosis.part == "policy" and knobs.max_model_len == AUTO and moves.length_is_typed
    if overshot and wanted and moves.last.diagnosis.figures.get("final_len", 0) > wanted:
        yield moves.with_length(knobs, wanted)
    untyped = moves.may_shorten and not moves.length_is_typed
    start = moves.considerate(_before_shortages(moves, knobs) if short else knobs)
    if moves.promised_length:
        start = moves.with_length(start, moves.promised_length)
    if moves.beliefs.cache(start) is None or not moves.beliefs.knows_need:
        yield replace(start, max_model_len=AUTO) if untyped and moves.may_use_auto else start
        return
    if untyped:
        roomy = wanted and _cache(moves, start) - VARIATION_BYTES >= moves.beliefs.need(start, wanted, moves.requests)
        if roomy and not short and start.max_model_len in (None, AUTO):
            yield start
        yield from _shorten(moves, start, typed=False)
        return
    length = wanted or moves.least_length
    for kept in _keep(moves, start, length, last_resort=not moves.may_shorten or length == moves.least_length):
        yield moves.with_length(kept, length)
    if moves.may_shorten:
        yield from _shorten(moves, start, typed=True)


def fit(moves: Moves, knobs: Knobs) -> Knobs | None:
    """The knobs, with whatever else the cache needs to hold the context. None when nothing untried can."""
    return next((candidate for candidate in _candidates(moves, knobs) if moves.is_new(candidate)), None)


def spare_cache(moves: Moves, knobs: Knobs) -> float | None:
    """The cache that could go without shortening the context; None if that is unknown."""
    if moves.beliefs.cache(knobs) is None or not moves.beliefs.knows_need or not moves.wanted_length:
        return None
    return _cache(moves, knobs) - moves.beliefs.need(knobs, moves.wanted_length, moves.requests)
