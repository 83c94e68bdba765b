"""What NVML and the logs of earlier attempts show of the GPU and of the other processes on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from safeserve.budget.estimate import CUDA_CONTEXT_BYTES, overhead
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import FailureDetail, Stage
from safeserve.remedies.types import Attempt
from safeserve.units import GIB, MIB

# Differences in free memory smaller than this are the CUDA context, not a neighbour.
NEIGHBOUR_BYTES = 600 * MIB
# After a check of free memory that failed without figures, this share of the GPU less is taken to be free.
_BLIND_SHARE = 0.05
# vLLM books a process that arrives during its profile run as its own use outside PyTorch. One rank by itself stays
# within this much of the estimate.
_MOST_NON_TORCH_EXCESS_BYTES = 2 * GIB


@dataclass(frozen=True)
class FreeMemory:
    """What other processes leave to vLLM, its CUDA context included."""

    at_start: float
    late_bytes: float = 0  # what they take on top, after vLLM has sized its cache


def free_in_log(attempt: Attempt) -> float | None:
    """The memory that other processes left to vLLM, at the last moment that the log shows."""
    figures = attempt.diagnosis.figures
    if "process_bytes" in figures and "free_bytes" in figures:
        return figures["process_bytes"] + figures["free_bytes"]
    return free_at_startup(attempt)


def free_at_startup(attempt: Attempt) -> float | None:
    figures = attempt.diagnosis.figures
    free = figures.get("free_bytes" if "requested_bytes" in figures else "startup_free_bytes")
    return None if free is None else free + CUDA_CONTEXT_BYTES


def free_memory(setup: Setup, card: Card, history: Sequence[Attempt]) -> Iterator[FreeMemory]:
    """During each attempt, and last as the next launch will find it. A log's figure holds until NVML sees a change."""
    first_logged = None if card.measured else next(filter(None, map(free_at_startup, history)), None)
    at_start = least = first_logged or float(card.free_bytes)
    by_nvml = card.free_bytes
    for attempt in (*history, None):
        reading = attempt.card if attempt else card
        if card.measured and reading:
            change, by_nvml = reading.free_bytes - by_nvml, reading.free_bytes
            at_start, least = at_start + change, least + change if change > 0 else least
        if attempt:
            at_start, least = _during(attempt, setup, card, at_start, least)
        late = at_start - least
        yield FreeMemory(at_start, late if late > NEIGHBOUR_BYTES / 2 else 0)


def _during(attempt: Attempt, setup: Setup, card: Card, at_start: float, least: float) -> tuple[float, float]:
    stage, logged = attempt.diagnosis.stage, free_in_log(attempt)
    requested = setup.utilization(attempt.settings) * card.total_bytes + CUDA_CONTEXT_BYTES
    if (startup := free_at_startup(attempt)) is not None:
        at_start = startup
    elif stage is Stage.FREE_MEMORY and not attempt.predicted:
        at_start = min(at_start, requested - _BLIND_SHARE * card.total_bytes)
    elif logged is not None and not card.measured and stage is not Stage.SERVING:
        # Nothing shows when the neighbour came. It may have been there all along, unless vLLM's check rules that out.
        at_start = min(at_start, max(logged, requested if setup.checks_free_memory(attempt.settings) else 0))
    return at_start, min(least, at_start, at_start if logged is None else logged)


def with_free(card: Card, free: FreeMemory) -> Card:
    shared = card.free_bytes - free.at_start + free.late_bytes > NEIGHBOUR_BYTES
    return replace(card, free_bytes=int(free.at_start), dedicated=False if shared else card.dedicated)


def _amounts_held(setup: Setup, attempt: Attempt) -> Iterator[float]:
    figures, ranks = attempt.diagnosis.figures, setup.ranks(attempt.settings)
    if attempt.card:
        yield attempt.card.neighbour_bytes
    total = figures.get("total_bytes") or (attempt.card.total_bytes if attempt.card else None)
    # Several ranks' communication buffers exist before vLLM looks, and would pass for a neighbour.
    if total and (free := free_in_log(attempt)) is not None and total - free > NEIGHBOUR_BYTES * min(2, ranks):
        yield total - free
    if (
        attempt.diagnosis.part is FailureDetail.DRIVER
    ):  # Only a neighbour's growth makes the cache's last extension fail.
        yield (attempt.card.neighbour_bytes if attempt.card else 0) + 2 * NEIGHBOUR_BYTES
    beside_weights = figures.get("consumed_bytes", 0) - figures.get("weights_bytes", float("inf"))
    non_torch = figures.get("non_torch_bytes", beside_weights)
    if ranks == 1 and non_torch > overhead(setup, attempt.settings).non_torch + _MOST_NON_TORCH_EXCESS_BYTES:
        yield non_torch


def held_by_others(setup: Setup, attempts: Sequence[Attempt]) -> int:
    """The most bytes that other processes held during these attempts; 0 if there was no sign of any.

    `setup` is as the logs have corrected it.
    """
    if setup.cpu or (setup.card and setup.card.unified):
        return 0  # The host's own use is always there.
    held = max((amount for attempt in attempts for amount in _amounts_held(setup, attempt)), default=0)
    return int(held) if held > NEIGHBOUR_BYTES else 0


def log_accounts_for_the_card(attempt: Attempt) -> bool:
    """Whether the error said how much was free, so that no process can have come and gone unseen."""
    return "free_bytes" in attempt.diagnosis.figures
