"""What the logs of earlier attempts show of vLLM's mode and of the card."""

from collections.abc import Sequence
from dataclasses import replace

from safeserve.budget.estimate import CONTEXT_BYTES, MARGIN_BYTES
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import Stage
from safeserve.engine.knobs import AUTO
from safeserve.remedies.types import Attempt
from safeserve.units import MIB

# Differences in free memory smaller than this are the CUDA context, not a neighbour.
NEIGHBOUR_BYTES = 600 * MIB


def last_to_log(history: Sequence[Attempt], figure: str) -> Attempt | None:
    return next((attempt for attempt in reversed(history) if attempt.diagnosis.figures.get(figure, 0) > 0), None)


def informed(setup: Setup, history: Sequence[Attempt]) -> Setup:
    """The setup, overruled by what the logs have shown."""
    for attempt in history:
        figures, knobs = attempt.diagnosis.figures, attempt.knobs
        failed_check = attempt.diagnosis.stage is Stage.FREE_MEMORY and "requested_bytes" in figures
        if (failed_check or "not_extensible" in figures) and "extensible" not in figures and not knobs.kv_cache_bytes:
            setup = replace(setup, options=replace(setup.options, extensible=False))
        if "no_chunked_prefill" in figures:
            setup = replace(setup, options=replace(setup.options, chunked_prefill=False))
        if "cpu" in figures or attempt.diagnosis.part == "cpu":
            setup = replace(setup, cpu=True, card=None)
        if knobs.max_model_len in (None, AUTO) and (
            length := figures.get("model_max_len", figures.get("max_model_len"))
        ):
            setup = replace(setup, logged_length=int(length))
        if not (knobs.max_num_batched_tokens or knobs.max_num_seqs) and "max_num_batched_tokens" in figures:
            setup = replace(setup, logged_batched_tokens=int(figures["max_num_batched_tokens"]))
        if not knobs.max_capture_size and figures.get("max_capture_size"):
            setup = replace(setup, logged_capture_size=int(figures["max_capture_size"]))
    return setup


def free_in_log(attempt: Attempt) -> float | None:
    """The memory that other processes left to vLLM, at the last moment that the log shows."""
    figures = attempt.diagnosis.figures
    if "process_bytes" in figures and "free_bytes" in figures:
        return figures["process_bytes"] + figures["free_bytes"]
    return _free_at_startup(attempt)


def _free_at_startup(attempt: Attempt) -> float | None:
    figures = attempt.diagnosis.figures
    free = figures.get("free_bytes" if "requested_bytes" in figures else "startup_free_bytes")
    return None if free is None else free + CONTEXT_BYTES


def card_at_start(setup: Setup, card: Card, attempt: Attempt) -> Card:
    """`card` with what was free when that attempt sized its cache."""
    free = _free_at_startup(attempt) or (attempt.card.free_bytes if attempt.card and card.measured else None)
    figures = attempt.diagnosis.figures
    if free and 0 < figures.get("kv_cache_bytes", 0) < figures.get("available_kv_bytes", 0):
        # An extensible cache is sized late, so one far below its ceiling shows a neighbour that came meanwhile.
        requested = setup.limits(attempt.knobs).utilization * card.total_bytes
        lost = figures["available_kv_bytes"] - figures["kv_cache_bytes"] - figures.get("graph_bytes", 0)
        if lost > NEIGHBOUR_BYTES:
            free = min(free, max(requested - lost + CONTEXT_BYTES + MARGIN_BYTES, free_in_log(attempt) or 0))
    return replace(card, free_bytes=int(free)) if free else card


def card_at_failure(card: Card, attempt: Attempt) -> Card:
    free = free_in_log(attempt)
    return card if free is None else replace(card, free_bytes=int(free))
