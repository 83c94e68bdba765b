"""The values worth trying for each setting, the one that saves most memory last, and the rules between settings."""

import math
from collections.abc import Iterable

from safeserve.budget.setup import Limits
from safeserve.budget.speed import graphs_cover_decoding
from safeserve.diagnosis.sites import ScalesWith
from safeserve.diagnosis.stages import FailureDetail, LogFact, Stage
from safeserve.engine.release import Sizing
from safeserve.engine.vllm_settings import AUTO, VllmSettings
from safeserve.remedies.costs import memory_use
from safeserve.remedies.problem import Problem
from safeserve.remedies.suspects import FEWEST_TOKENS
from safeserve.units import GIB

_SMALLEST_CAPTURE = 8
# The values worth trying for a count: each power of two, and the number halfway to the next.
_COUNTS = sorted((base << shift for base in (2, 3) for shift in range(16)), reverse=True)
_POWERS_OF_TWO = [count for count in _COUNTS if count % 3]
_PIXELS = (2048**2, 1024**2, 512**2)
_MOST_GPUS_UNSEEN = 8  # in one machine; without NVML, vLLM is left to count them


def lengths(problem: Problem) -> Iterable[int]:
    """The search fits the context to the cache by itself. These are for costs that grow with the context.

    In place of a typed length, `auto` changes such costs too: vLLM then prepares for the model's whole context.
    """
    if problem.may_use_auto and problem.length_is_typed:
        yield AUTO
    whole_prompts = problem.setup.fixed_flags.chunked_prefill is False
    suspected = problem.calibrated.guesses or any(
        one.scales_with is ScalesWith.CONTEXT for one in problem.calibrated.overheads
    )
    if problem.may_shorten and problem.known_length and (whole_prompts or suspected):
        length = problem.known_length
        while length > problem.least_length:
            yield (length := max(length // 2, problem.least_length))


def fewest_seqs(problem: Problem) -> int:
    return max(problem.policy.min_seqs, problem.workload.requests, problem.setup.fixed_flags.least_seqs)


def _seqs_between(fewest: int, now: int) -> list[int]:
    return [count for count in sorted({*_COUNTS, fewest}, reverse=True) if fewest <= count < now]


def seqs(problem: Problem) -> list[int]:
    return _seqs_between(fewest_seqs(problem), problem.first_limits.seqs)


def _tokens_below(problem: Problem, now: int) -> list[int]:
    fixed_flags = problem.setup.fixed_flags
    if fixed_flags.whole_media_items or fixed_flags.chunked_prefill is False:
        return []
    block = max(memory_use(problem.calibrated, problem.first).blocks.block_tokens, problem.logged("block_tokens"))
    fewest = max(FEWEST_TOKENS, block, problem.logged("least_batched_tokens"))
    return [count for count in _POWERS_OF_TWO if fewest <= count < now]


def batched_tokens(problem: Problem) -> list[int]:
    counts = _tokens_below(problem, problem.first_limits.batched_tokens)
    return [count for count in counts if count >= problem.setup.fixed_flags.least_batched_tokens]


def _may_cap(problem: Problem, limit: str) -> bool:
    """A cap bounds only the steps that serve requests. Whoever has locked a limit does not want it capped either."""
    failed_serving = any(attempt.diagnosis.stage is Stage.SERVING for attempt in problem.history)
    return failed_serving and bool(problem.setup.release.version) and problem.may_change(limit)


def active_seqs(problem: Problem) -> list[int]:
    fewest = max(problem.policy.min_seqs, problem.workload.requests)
    return _seqs_between(fewest, problem.first_limits.step_seqs) if _may_cap(problem, "max_num_seqs") else []


def scheduled_tokens(problem: Problem) -> list[int]:
    may_cap = _may_cap(problem, "max_num_batched_tokens")
    return _tokens_below(problem, problem.first_limits.step_tokens) if may_cap else []


def cap_has_room(problem: Problem, settings: VllmSettings, limits: Limits) -> bool:
    """A cap must be below the batch limit, and leave a token for every request that runs and for its drafts."""
    least = limits.step_seqs * (1 + problem.setup.fixed_flags.speculative_tokens)
    return least <= (settings.scheduled_tokens or 0) < limits.batched_tokens


def batch_has_room(problem: Problem, settings: VllmSettings, limits: Limits) -> bool:
    """A batch must hold every sequence, with slots for its drafts, and the largest graph that was asked for."""
    drafts = problem.setup.fixed_flags.speculative_tokens
    most_seqs = settings.max_num_seqs or problem.first_limits.seqs
    return limits.batched_tokens >= max(most_seqs * (2 * (1 + drafts) if drafts else 1), settings.max_capture_size or 0)


def capture_sizes(problem: Problem) -> list[int]:
    smallest = max(_SMALLEST_CAPTURE, 1 + problem.setup.fixed_flags.speculative_tokens)
    return [count for count in _POWERS_OF_TWO if smallest <= count < problem.first_limits.capture_size]


def graphs_may_stop_there(problem: Problem, settings: VllmSettings, limits: Limits) -> bool:
    """Decoding keeps a graph for every batch that can run, unless the sequences cannot fall that far."""
    seqs_are_held = not problem.may_change("max_num_seqs") or limits.seqs <= fewest_seqs(problem)
    return not settings.eager and (seqs_are_held or graphs_cover_decoding(problem.setup, limits))


def graph_modes(problem: Problem) -> list[str]:
    setup, mode = problem.setup, problem.first.graph_mode
    # Piecewise graphs were the default until full ones joined them.
    full = mode in ("FULL_AND_PIECEWISE", "FULL") or (mode is None and setup.release.number >= (0, 11))
    return (
        ["PIECEWISE"]
        if full and problem.first_limits.capture_size and setup.fixed_flags.optimization_level != 1
        else []
    )


def without_extensible_cache(problem: Problem) -> list[bool]:
    """Its margin is what a desktop or the host lives on, so those keep it."""
    card, first = problem.setup.card, problem.first
    margin_is_spare = card and not (card.desktop or is_unified(problem))
    return [False] if margin_is_spare and not first.extensible_cache and is_extensible(problem) else []


def is_extensible(problem: Problem) -> bool:
    return problem.setup.sizing(problem.first) is Sizing.EXTENSIBLE


def tensor_parallel_sizes(problem: Problem) -> list[int]:
    card, now = problem.calibrated.card, problem.first.tensor_parallel
    most = card.usable_count * now // problem.setup.ranks(problem.first)
    if not card.measured:
        most = min(_MOST_GPUS_UNSEEN, 2 * problem.last.settings.tensor_parallel)
    return [size for size in range(now + 1, most + 1) if problem.setup.shape.splits_over(size)]


def offloads(problem: Problem) -> list[float]:
    now = problem.first.cpu_offload_gb or 0
    weights = memory_use(problem.calibrated, problem.first).weight_bytes / GIB
    host_is_full = any(attempt.diagnosis.stage is Stage.HOST_MEMORY for attempt in problem.history)
    spare_ram = not (problem.setup.cpu or is_unified(problem) or host_is_full)
    return [now + float(gib) for gib in (1, *reversed(_COUNTS)) if gib < weights and spare_ram]


def is_unified(problem: Problem) -> bool:
    card = problem.calibrated.card
    return card.unified or (not card.measured and LogFact.UNIFIED in problem.signs)


def is_multimodal(problem: Problem) -> bool:
    failed_there = any(attempt.diagnosis.part is FailureDetail.ENCODER for attempt in problem.history)
    return bool(problem.setup.shape.vision or problem.logged("encoder_tokens") or failed_there)


def pixels(problem: Problem) -> list[int]:
    """Only some processors take `max_pixels`. Others ignore it, or raise an error."""
    vision, typed = problem.setup.shape.vision, problem.first.max_pixels
    is_taken = typed or (vision and vision.takes_max_pixels)
    return [most for most in _PIXELS if is_taken and most < (typed or math.inf)]


def draft_tokens(problem: Problem) -> list[int]:
    """Above the number of a checkpoint's own draft layers, vLLM takes only multiples of it."""
    fixed_flags = problem.setup.fixed_flags
    layers = sum(count for _, count in problem.setup.shape.draft_caches) if fixed_flags.own_draft_layers else 1
    counts = (count for count in halvings(problem.first.draft_tokens) if count >= fixed_flags.least_draft_tokens)
    return [count for count in counts if count <= layers or not count % max(1, layers)]


def halvings(count: int | None) -> Iterable[int]:
    while count and (count := count // 2):
        yield count
