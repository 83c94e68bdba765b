"""What NVML and the logs of earlier attempts show of the card and of the other processes on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from safeserve.budget.estimate import CONTEXT_BYTES
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import Stage
from safeserve.remedies.types import Attempt
from safeserve.units import MIB

# Differences in free memory smaller than this are the CUDA context, not a neighbour.
NEIGHBOUR_BYTES = 600 * MIB
# After a check of free memory that failed without figures, this share of the card less is taken to be free.
_BLIND_SHARE = 0.05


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
    return None if free is None else free + CONTEXT_BYTES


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
    requested = setup.utilization(attempt.knobs) * card.total_bytes + CONTEXT_BYTES
    if (startup := free_at_startup(attempt)) is not None:
        at_start = startup
    elif stage is Stage.FREE_MEMORY and not attempt.predicted:
        at_start = min(at_start, requested - _BLIND_SHARE * card.total_bytes)
    elif logged is not None and not card.measured and stage is not Stage.SERVING:
        # Nothing shows when the neighbour came. It may have been there all along, unless vLLM's check rules that out.
        at_start = min(at_start, max(logged, requested if setup.checks_free_memory(attempt.knobs) else 0))
    return at_start, min(least, at_start, at_start if logged is None else logged)


def with_free(card: Card, free: FreeMemory) -> Card:
    shared = card.free_bytes - free.at_start + free.late_bytes > NEIGHBOUR_BYTES
    return replace(card, free_bytes=int(free.at_start), dedicated=False if shared else card.dedicated)
