"""The remedy table: for each stage, the steps to try in order.

A step returns the knobs unchanged when it cannot help. `fitting.fit` then adds what the cache needs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from safeserve.budget.estimate import CONTEXT_BYTES, least_weight_bytes
from safeserve.diagnosis.stages import Stage
from safeserve.engine.knobs import Knobs
from safeserve.engine.release import Feature, Sizing
from safeserve.remedies.fitting import holds, leanest, spare_cache, trimmed
from safeserve.remedies.moves import CUSHION_BYTES, SMALLEST_CAPTURE, Moves
from safeserve.units import GIB, MIB

# Beyond this share of the cache, cutting what overran is cheaper than making room for it.
_AFFORDABLE_SHARE = 0.2
_CAPTURE_SIZES = (256, 128, 64, 32, 16, SMALLEST_CAPTURE)


@dataclass(frozen=True)
class Step:
    text: str
    apply: Callable[[Moves, Knobs], Knobs]
    fits_context: bool = True  # False where the step has decided the context itself


def _halved_until(start: int, enough: Callable[[int], bool]) -> int:
    value = start // 2
    while value > 1 and not enough(value):
        value //= 2
    return value


def _extensible(moves: Moves, knobs: Knobs) -> bool:
    return moves.setup.sizing(knobs) is Sizing.EXTENSIBLE


def _cache_exists(moves: Moves, knobs: Knobs) -> bool:
    """Whether the cache held memory when the attempt failed, so that a smaller one would have helped."""
    diagnosis = moves.last.diagnosis
    if diagnosis.stage in (Stage.KV_ALLOC, Stage.SERVING):
        return True
    return not _extensible(moves, knobs) and diagnosis.part != "trial" and diagnosis.stage is not Stage.PROFILE


def _affordable(moves: Moves, knobs: Knobs) -> float:
    cache, spare = moves.beliefs.cache(knobs), spare_cache(moves, knobs)
    if cache is None:
        return 2 * GIB
    return max(0, min(_AFFORDABLE_SHARE * cache, cache if spare is None else spare))


def _with_room(moves: Moves, knobs: Knobs) -> Knobs:
    if not _cache_exists(moves, knobs):
        return knobs
    deficit = moves.beliefs.deficit(knobs)
    amount = deficit + CUSHION_BYTES if deficit > 0 else 0
    if moves.overruns > 1:  # The figures have been wrong, and the cache would swallow whatever a cut frees.
        amount = max(amount, min(_affordable(moves, knobs), 2.0**moves.overruns * CUSHION_BYTES))
    return moves.less_memory(knobs, amount) if amount else knobs


def _last_stand(moves: Moves, knobs: Knobs) -> Knobs:
    """Where the estimates see no way through, one launch with the most room that the rules allow settles it."""
    beliefs, lean = moves.beliefs, trimmed(moves, knobs)
    cache = beliefs.cache(lean)
    if not _cache_exists(moves, knobs) or cache is None or not beliefs.knows_need:
        return knobs
    least = beliefs.need(lean, moves.least_length, moves.requests) + 64 * MIB
    keep = max(least, cache / 2 if lean != knobs else 0)
    if keep < cache:
        lean = moves.less_memory(lean, cache - keep)
    if lean == knobs:
        return knobs
    length = beliefs.longest(lean, min(keep, cache) - 32 * MIB, moves.most_length, moves.requests)
    return moves.with_length(lean, max(length // 64 * 64, moves.least_length))


def _defragment(moves: Moves, knobs: Knobs) -> Knobs:
    figures = moves.last.diagnosis.figures
    wasted = figures.get("reserved_unallocated_bytes", 0)
    helps = wasted >= max(GIB, figures.get("tried_bytes", 0) - figures.get("free_bytes", 0))
    usable = moves.may("expandable_segments") and not moves.setup.options.allocator_is_fixed
    return replace(knobs, expandable_segments=True) if helps and usable else knobs


def _under_free_memory(moves: Moves, knobs: Knobs) -> Knobs:
    card, diagnosis = moves.beliefs.card, moves.last.diagnosis
    if not (moves.last.predicted or "requested_bytes" in diagnosis.figures or "less than" in diagnosis.cause):
        return knobs  # Not even a CUDA context fits, and no flag makes that smaller.
    if least_weight_bytes(moves.setup, knobs) > card.free_bytes and moves.setup.card:
        knobs, heavy = _lighter_weights(moves, knobs), knobs
        if knobs == heavy:
            return knobs
    # Before any launch the size of the CUDA context is a guess.
    cushion = CUSHION_BYTES * (2 if moves.last.predicted else moves.beliefs.failures(Stage.FREE_MEMORY))
    cushion += GIB if knobs.kv_cache_bytes else 0  # There the utilization sizes nothing, so slack is free.
    usable = (card.free_bytes - CONTEXT_BYTES - cushion) / card.total_bytes
    now = moves.setup.limits(knobs).utilization
    lowered = moves.at_most(knobs, usable if usable < now else now - 0.05)
    deficit = 0 if moves.setup.cpu or knobs.kv_cache_bytes else moves.beliefs.deficit(lowered)
    return moves.less_memory(lowered, deficit) if deficit > 0 and lowered != knobs else lowered


def _lighter_weights(moves: Moves, knobs: Knobs) -> Knobs:
    beliefs = moves.beliefs
    if not (beliefs.weights(knobs) and moves.setup.card) or beliefs.weights(knobs) < beliefs.card.free_bytes - GIB:
        # The size is unknown, or the estimate has just been proved wrong.
        blind = (moves.more_gpus(knobs), moves.text_only(knobs))
        doubling = max(beliefs.card.total_bytes / 4, (knobs.cpu_offload_gb or 0) * GIB)
        return next((lighter for lighter in blind if lighter != knobs), moves.offload(knobs, doubling))
    length = min(moves.wanted_length or 8192, max(8192, moves.least_length))
    for move in (moves.more_gpus,) * 4 + (moves.text_only,):
        knobs = knobs if holds(moves, moves.within_free(knobs), length) else move(knobs)
    short = beliefs.need(knobs, length, moves.requests) - (beliefs.cache(moves.within_free(knobs)) or 0)
    return moves.offload(knobs, short + GIB / 2) if short > 0 else knobs


def _less_media(moves: Moves, knobs: Knobs) -> Knobs:
    return moves.less_media(knobs) if moves.last.diagnosis.part == "encoder" else knobs


def _text_only(moves: Moves, knobs: Knobs) -> Knobs:
    return moves.text_only(knobs) if moves.last.diagnosis.part == "encoder" else knobs


def _smaller_step(moves: Moves, knobs: Knobs) -> Knobs:
    """Cut the limit that drives the failed step until its peak fits, and the other too if that has been tried."""
    beliefs, diagnosis, limits = moves.beliefs, moves.last.diagnosis, moves.setup.limits(knobs)
    share = beliefs.peak(knobs) / (4 if diagnosis.stage is Stage.PROFILE or _extensible(moves, knobs) else 2)

    def enough(smaller: Knobs) -> bool:
        if not _cache_exists(moves, knobs):  # Whatever the peak takes will come out of the cache.
            return beliefs.peak(smaller) <= max(share, beliefs.activation(replace(smaller, max_num_seqs=1)) / 8)
        return beliefs.deficit(smaller) <= _affordable(moves, smaller) / 4

    def cut_seqs(start: Knobs) -> Knobs:
        seqs = _halved_until(
            limits.seqs, lambda count: count <= limits.seqs // 8 or enough(moves.fewer_seqs(start, count))
        )
        return moves.fewer_seqs(start, seqs)

    def cut_tokens(start: Knobs) -> Knobs:
        floor = limits.batched_tokens // 16
        tokens = _halved_until(limits.batched_tokens, lambda n: n <= floor or enough(moves.fewer_tokens(start, n)))
        return moves.fewer_tokens(start, tokens)

    first, second = (cut_seqs, cut_tokens) if diagnosis.part == "sampler" else (cut_tokens, cut_seqs)
    smaller = first(knobs)
    if not diagnosis.part or beliefs.failures(diagnosis.stage) > 2:
        smaller = second(smaller)
    return _with_room(moves, smaller) if smaller != knobs else knobs


def _other_limit(moves: Moves, knobs: Knobs) -> Knobs:
    limits = moves.setup.limits(knobs)
    smaller = moves.fewer_tokens(moves.fewer_seqs(knobs, limits.seqs // 4), limits.batched_tokens // 4)
    return _with_room(moves, smaller) if smaller != knobs else knobs


def _whole_prompts(moves: Moves, knobs: Knobs) -> Knobs:
    return _shorter_context(moves, knobs) if moves.setup.options.chunked_prefill is False else knobs


def _eager_if_compiling(moves: Moves, knobs: Knobs) -> Knobs:
    again = moves.last.diagnosis.part == "compile" and moves.beliefs.failures(Stage.PROFILE) > 1
    return moves.eager(knobs) if again else knobs


def _everything_if_full(moves: Moves, knobs: Knobs) -> Knobs:
    """A small allocation has failed after a cut, so the card is all but full and small steps would waste launches."""
    small = moves.last.diagnosis.figures.get("tried_bytes", GIB) < 2 * CUSHION_BYTES
    return leanest(moves, knobs) if small and moves.beliefs.failures(Stage.PROFILE) > 1 else knobs


def _as_many_seqs_as_blocks(moves: Moves, knobs: Knobs) -> Knobs:
    blocks = moves.last.diagnosis.figures.get("state_blocks", moves.setup.limits(knobs).seqs // 2)
    fewer = moves.fewer_seqs(knobs, blocks, floor=1)
    return fewer if moves.setup.limits(fewer).seqs <= blocks else knobs


def _smaller_cache(moves: Moves, knobs: Knobs) -> Knobs:
    beliefs, figures = moves.beliefs, moves.last.diagnosis.figures
    if not _cache_exists(moves, knobs):
        return knobs
    refused = figures.get("tried_bytes", figures.get("requested_bytes", 0)) - figures.get("free_bytes", 0)
    if moves.last.diagnosis.stage is Stage.KV_ALLOC and refused > 0:
        refused += beliefs.graphs(knobs) + beliefs.peak(knobs)
    amount = max(beliefs.deficit(knobs), refused) + CUSHION_BYTES
    repeats = beliefs.failures(moves.last.diagnosis.stage)
    if repeats > 1 or amount <= CUSHION_BYTES:  # The figures do not explain the failure, so search in widening steps.
        blind = max(GIB / 2, 0.1 * (beliefs.cache(knobs) or 0)) * 2.0 ** max(1, repeats)
        amount = max(amount, min(blind, 0.6 * (beliefs.cache(knobs) or 100 * GIB)))
    return moves.less_memory(knobs, amount)


def _slightly_smaller_cache(moves: Moves, knobs: Knobs) -> Knobs:
    # What a new neighbour took, or what is missing before the first graph, no number of graphs explains.
    cheap = moves.beliefs.deficit(knobs) - moves.beliefs.arrived_bytes <= _affordable(moves, knobs) - CUSHION_BYTES
    figures = moves.last.diagnosis.figures
    full_already = figures.get("graphs_captured") == 0 and figures.get("tried_bytes", GIB) < CUSHION_BYTES
    first = moves.beliefs.failures(Stage.GRAPH_CAPTURE) == 1
    return _smaller_cache(moves, knobs) if (cheap and first) or full_already else knobs


def _fewer_graphs(moves: Moves, knobs: Knobs) -> Knobs:
    beliefs = moves.beliefs
    room = beliefs.capture_room(moves.last)

    def enough(smaller: Knobs) -> bool:
        if _cache_exists(moves, knobs):
            return beliefs.deficit(smaller) <= _affordable(moves, smaller) / 4
        # Here the graphs come out of the cache, so they get a modest share, and less if the context would suffer.
        spare = spare_cache(moves, smaller)
        return beliefs.graphs(smaller) <= (0.05 if spare is not None and spare < 0 else _AFFORDABLE_SHARE) * room

    candidates = [smaller for size in _CAPTURE_SIZES if (smaller := moves.fewer_graphs(knobs, size)) != knobs]
    return _with_room(moves, next(filter(enough, candidates), candidates[-1])) if candidates else knobs


def _fewer_seqs_for_graphs(moves: Moves, knobs: Knobs) -> Knobs:
    limits = moves.setup.limits(knobs)
    follows = moves.setup.release.has(Feature.SIZES_FOLLOW_SEQS) and not knobs.max_capture_size
    return moves.fewer_seqs(knobs, limits.capture_size // 16) if follows and limits.capture_size else knobs


def _headroom(moves: Moves, knobs: Knobs) -> Knobs:
    """A smaller step, and as much more headroom as the cache can spare."""
    smaller = _smaller_step(moves, _defragment(moves, knobs))
    spare = spare_cache(moves, smaller)
    extra: float = 512 * MIB * max(1, moves.beliefs.failures(Stage.SERVING))
    if moves.setup.limits(smaller) == moves.setup.limits(knobs):
        extra += max(0, moves.beliefs.deficit(smaller))
    elif (smaller.utilization, smaller.kv_cache_bytes) != (knobs.utilization, knobs.kv_cache_bytes):
        extra = 0
    amount = extra if spare is None else min(extra, spare)
    roomier = moves.less_memory(smaller, amount) if amount > 64 * MIB else smaller
    if (spare_cache(moves, roomier) or 0) >= 0:
        return roomier
    # The room that the step needs would cost the context, so keep the cache and cut the step further.
    return _other_limit(moves, replace(smaller, utilization=knobs.utilization, kv_cache_bytes=knobs.kv_cache_bytes))


def _shorter_context(moves: Moves, knobs: Knobs) -> Knobs:
    length = moves.setup.limits(knobs).length or 16384
    shorter = max(length // 2, moves.least_length)
    return moves.with_length(knobs, shorter) if moves.may_shorten and shorter < length else knobs


def _once(move: Callable[[Moves, Knobs], Knobs]) -> Callable[[Moves, Knobs], Knobs]:
    """A rung of the plain ladder: without a stage to go by, each is tried once."""

    def apply(moves: Moves, knobs: Knobs) -> Knobs:
        first = next(attempt.knobs for attempt in moves.history if attempt.diagnosis.stage is Stage.UNKNOWN_OOM)
        result = move(moves, knobs)
        return knobs if set(result.differences(knobs)) & set(first.differences(knobs)) else result

    return apply


def _untyped_shorter(moves: Moves, knobs: Knobs) -> Knobs:
    return knobs if moves.length_is_typed else _shorter_context(moves, knobs)


_DEFRAGMENT = Step("PyTorch's expandable segments, if much is reserved but unallocated", _defragment)
_EAGER = Step("eager mode", Moves.eager)
_SMALLER_CACHE = Step("lower the utilization or the pinned bytes by the shortfall", _smaller_cache)
_SMALLER_STEP = Step("fewer sequences if the sampler failed, else fewer batched tokens", _smaller_step)
_OTHER_LIMIT = Step("cut the other batch limit", _other_limit)
_LAST_STAND = Step("the smallest batch limits and graphs, beside a smaller cache", _last_stand, fits_context=False)
_LIGHTER_WEIGHTS = Step("if allowed: more GPUs, text only, CPU offload", _lighter_weights)
_FIT = Step(
    "an untyped context to what fits; else smaller batch limits and fewer graphs, more utilization on a dedicated "
    "card, what `--safe-allow` permits, eager mode; a typed context last",
    lambda moves, knobs: knobs,
)

STEPS: dict[Stage, tuple[Step, ...]] = {
    Stage.FREE_MEMORY: (Step("utilization to just under free / total", _under_free_memory),),
    Stage.WEIGHTS: (_DEFRAGMENT, _LIGHTER_WEIGHTS),
    Stage.PROFILE: (
        _DEFRAGMENT,
        Step("if allowed and the encoder failed: one item of each kind in a prompt", _less_media),
        Step("eager mode, if compiling has failed twice", _eager_if_compiling),
        Step("every permitted saving at once, if a small allocation fails after a cut", _everything_if_full),
        _SMALLER_STEP,
        Step("if allowed and the encoder failed: text only", _text_only),
        Step("a shorter context, if prefill is not chunked", _whole_prompts, fits_context=False),
        _OTHER_LIMIT,
        _EAGER,
        _LIGHTER_WEIGHTS,
    ),
    Stage.KV_NONE: (_FIT,),
    Stage.KV_TOO_SMALL: (_FIT,),
    Stage.STATE_BLOCKS: (
        Step("as many sequences as there are blocks", _as_many_seqs_as_blocks, fits_context=False),
        Step("more utilization on a dedicated card", Moves.more_memory),
    ),
    Stage.KV_ALLOC: (_SMALLER_CACHE, _LAST_STAND),
    Stage.GRAPH_CAPTURE: (
        _DEFRAGMENT,
        Step("a slightly smaller cache (not in extensible mode, nor for the trial capture)", _slightly_smaller_cache),
        Step("fewer capture sizes", _fewer_graphs),
        Step("fewer sequences, which capture sizes follow", _fewer_seqs_for_graphs),
        Step("piecewise graphs only", lambda moves, knobs: _with_room(moves, moves.cheaper_graphs(knobs))),
        _SMALLER_CACHE,
        _EAGER,
        _LAST_STAND,
    ),
    Stage.WARMUP: (_DEFRAGMENT, _SMALLER_STEP, _SMALLER_CACHE, _OTHER_LIMIT, _LAST_STAND, _EAGER),
    Stage.SERVING: (
        Step("a smaller step and more headroom, keeping the context", _headroom),
        _OTHER_LIMIT,
        _SMALLER_CACHE,
        _LAST_STAND,
    ),
    Stage.UNKNOWN_OOM: (
        _DEFRAGMENT,
        Step("lower utilization", _once(lambda moves, knobs: moves.less_memory(knobs, _ladder_bytes(moves)))),
        Step("half an untyped context", _once(_untyped_shorter), fits_context=False),
        Step(
            "fewer capture sizes and smaller batch limits",
            _once(lambda m, k: m.fewer_graphs(_other_limit(m, k), 32)),
            False,
        ),
        Step("eager mode", Moves.eager, fits_context=False),
        Step("half the context", _shorter_context, fits_context=False),
    ),
}


def _ladder_bytes(moves: Moves) -> float:
    return max(GIB, 0.05 * moves.beliefs.card.total_bytes, moves.last.diagnosis.figures.get("tried_bytes", 0))
