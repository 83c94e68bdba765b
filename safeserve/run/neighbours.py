"""Whether other processes were the reason for a failure, and waiting for memory to come back."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tenacity import RetryCallState, Retrying, retry_if_not_result, wait_fixed

from safeserve.budget.estimate import CONTEXT_BYTES, overhead
from safeserve.budget.setup import Card, Setup
from safeserve.diagnosis.stages import Part
from safeserve.engine.knobs import Knobs
from safeserve.planning.ceilings import within_ceilings
from safeserve.preflight.gpus import NoGpuInfo
from safeserve.preflight.machine import Machine, visible_gpus
from safeserve.remedies.card_evidence import NEIGHBOUR_BYTES, free_in_log
from safeserve.remedies.footprint import footprint_bytes
from safeserve.remedies.learn import informed
from safeserve.remedies.types import Attempt, Policy
from safeserve.report.console import Console
from safeserve.units import GIB, duration, size

# vLLM books a process that arrives during its profile run as its own use outside PyTorch. One rank by itself stays
# within this much of the estimate.
_MOST_NON_TORCH_EXCESS_BYTES = 2 * GIB
# The driver is given this long to take back the memory of processes that have ended, from each sign of progress.
_RETURN_SECONDS, _POLL_SECONDS = 15, 0.25


def _signs(setup: Setup, attempt: Attempt) -> Iterator[float]:
    figures, ranks = attempt.diagnosis.figures, setup.ranks(attempt.knobs)
    if attempt.card:
        yield attempt.card.neighbour_bytes
    total = figures.get("total_bytes") or (attempt.card.total_bytes if attempt.card else None)
    # Several ranks' communication buffers exist before vLLM looks, and would pass for a neighbour.
    if total and (free := free_in_log(attempt)) is not None and total - free > NEIGHBOUR_BYTES * min(2, ranks):
        yield total - free
    if attempt.diagnosis.part is Part.DRIVER:  # Only a neighbour's growth makes the cache's last extension fail.
        yield (attempt.card.neighbour_bytes if attempt.card else 0) + 2 * NEIGHBOUR_BYTES
    beside_weights = figures.get("consumed_bytes", 0) - figures.get("weights_bytes", float("inf"))
    non_torch = figures.get("non_torch_bytes", beside_weights)
    if ranks == 1 and non_torch > overhead(setup, attempt.knobs).non_torch + _MOST_NON_TORCH_EXCESS_BYTES:
        yield non_torch


def held_by_others(setup: Setup, attempts: Sequence[Attempt]) -> int:
    """The most bytes that other processes held during these attempts; 0 if there was no sign of any."""
    if informed(setup, attempts).cpu or (setup.card and setup.card.unified):
        return 0  # The host's own use is always there.
    held = max((amount for attempt in attempts for amount in _signs(setup, attempt)), default=0)
    return int(held) if held > NEIGHBOUR_BYTES else 0


def others_have_arrived(machine: Machine, knobs: Knobs, our_pids: set[int]) -> bool:
    """Whether another process holds a noticeable part of these cards now."""
    try:
        gpus = visible_gpus(machine.command, machine.environ, machine.root)[: machine.setup.ranks(knobs)]
    except NoGpuInfo:
        return False
    others = (holder for gpu in gpus for holder in gpu.holders or () if holder.pid not in our_pids and holder.visible)
    return sum(holder.used_bytes or 0 for holder in others) > NEIGHBOUR_BYTES


def log_accounts_for_the_card(attempt: Attempt) -> bool:
    """Whether the error said how much was free, so that no process can have come and gone unseen."""
    return "free_bytes" in attempt.diagnosis.figures


def wait_for_memory(machine: Machine, knobs: Knobs, before: Card | None, our_pids: set[int]) -> None:
    """Until the card is as free as before a launch, or the next one would fail for the last one's sake."""
    known = {holder.pid for gpu in machine.gpus for holder in gpu.holders or ()} | our_pids
    most_free, rose_at = 0, 0.0

    def has_returned() -> bool:
        machine.read_gpus(knobs)
        if not (before and (now := machine.setup.card)):
            return True
        holders = [holder for gpu in machine.gpus for holder in gpu.holders or ()]
        arrived = sum(holder.used_bytes or 0 for holder in holders if holder.pid not in known and holder.visible)
        return now.free_bytes + arrived >= before.free_bytes - NEIGHBOUR_BYTES // 4

    def has_stopped_returning(state: RetryCallState) -> bool:
        nonlocal most_free, rose_at
        if machine.setup.card and machine.setup.card.free_bytes > most_free:
            most_free, rose_at = machine.setup.card.free_bytes, state.idle_for
        return state.idle_for - rose_at > _RETURN_SECONDS

    if before:
        poll = {"retry": retry_if_not_result(bool), "wait": wait_fixed(_POLL_SECONDS), "stop": has_stopped_returning}
        Retrying(**poll, retry_error_callback=lambda _: False)(has_returned)  # type: ignore[arg-type]


def _is_in_the_way(machine: Machine, typed: Knobs, policy: Policy) -> bool:
    """Whether other processes hold memory that this start would take. A desktop is not going to leave."""
    setup, card = machine.setup, machine.setup.card
    holders = [holder for gpu in machine.gpus[: setup.ranks(typed)] for holder in gpu.holders or ()]
    if not card or (all(holder.graphics for holder in holders) and (holders or card.unified)):
        return False
    idle = replace(setup, card=replace(card, free_bytes=card.total_bytes))
    knobs = within_ceilings(idle, typed, policy).knobs
    wanted = setup.utilization(knobs) * card.total_bytes + CONTEXT_BYTES
    if knobs.kv_cache_bytes and setup.model:
        wanted = max(wanted, footprint_bytes(setup, knobs, knobs.kv_cache_bytes))
    return card.free_bytes < min(wanted, card.total_bytes - NEIGHBOUR_BYTES)


def wait_for_others(machine: Machine, typed: Knobs, policy: Policy, most_seconds: float, console: Console) -> None:
    if not (card := machine.setup.card):
        console.warn(f"--safe-wait-for-gpu cannot be applied: {machine.no_gpus_because}")
    if not (card and _is_in_the_way(machine, typed, policy)):
        return
    held, began = size(card.neighbour_bytes), time.monotonic()
    console.say(
        f"other processes hold {held} of the GPU; waiting up to {duration(most_seconds)} for them to release it"
    )
    while (left := began + most_seconds - time.monotonic()) > 0:
        time.sleep(min(left, _POLL_SECONDS))
        machine.read_gpus(typed)
        if not _is_in_the_way(machine, typed, policy):
            console.say(f"the GPU has room after {duration(time.monotonic() - began)}")
            return
    held = size((machine.setup.card or card).neighbour_bytes)
    console.say(f"they still hold {held}, so the server is fitted beside them")
