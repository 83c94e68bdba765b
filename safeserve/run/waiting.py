"""Waiting for GPU memory to come back: from our own last launch, or from another server that is stopping."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from safeserve.budget.estimate import CUDA_CONTEXT_BYTES
from safeserve.budget.footprint import footprint_bytes
from safeserve.budget.policy import Policy
from safeserve.budget.setup import Card
from safeserve.engine.fixed_flags import Address
from safeserve.engine.vllm_settings import VllmSettings
from safeserve.planning.ceilings import within_ceilings
from safeserve.preflight import host
from safeserve.preflight.machine import Machine
from safeserve.remedies.neighbours import NEIGHBOUR_BYTES
from safeserve.report.console import Console
from safeserve.safe_options import SafeOptions
from safeserve.units import duration, size

_POLL_SECONDS = 0.25
# How long the driver may take to give back the memory of processes that have ended.
_RETURN_SECONDS = 15
# Memory that another process is releasing comes back without a longer pause than this.
_RELEASE_PAUSE_SECONDS = 0.4


def _wait(
    machine: Machine,
    settings: VllmSettings,
    has_room: Callable[[Card], bool],
    most_seconds: float,
    patience_seconds: float,
) -> bool:
    """Until the GPU has room, the time is up, or no memory has come back for `patience_seconds`."""
    began = rose_at = time.monotonic()
    most_free = machine.setup.card.free_bytes if machine.setup.card else 0
    while (card := machine.setup.card) and not has_room(card):
        now = time.monotonic()
        if card.free_bytes > most_free:
            most_free, rose_at = card.free_bytes, now
        if (left := min(began + most_seconds, rose_at + patience_seconds) - now) <= 0:
            return False
        time.sleep(min(left, _POLL_SECONDS))
        machine.read_gpus(settings)
    return True


def wait_for_our_memory(machine: Machine, settings: VllmSettings, before: Card | None, our_pids: set[int]) -> None:
    """Until the GPU is as free as before a launch, or the next one would fail for the last one's sake."""
    if not before:
        return
    known = {holder.pid for holder in machine.holders(settings)} | our_pids

    def has_returned(card: Card) -> bool:
        return card.free_bytes + machine.held_bytes(settings, besides=known) >= before.free_bytes - NEIGHBOUR_BYTES // 4

    machine.read_gpus(settings)
    _wait(machine, settings, has_returned, math.inf, _RETURN_SECONDS)


def wait_while_memory_is_released(machine: Machine, settings: VllmSettings) -> None:
    """A server that was stopped a moment ago takes a few seconds to let go of the GPU."""
    _wait(machine, settings, lambda card: card.dedicated is not False, _RETURN_SECONDS, _RELEASE_PAUSE_SECONDS)


def _is_in_the_way(machine: Machine, typed: VllmSettings, policy: Policy) -> bool:
    """Whether other processes hold memory that this start would take. A desktop is not going to leave."""
    setup, card = machine.setup, machine.setup.card
    holders = machine.holders(typed)
    if not card or (all(holder.graphics for holder in holders) and (holders or card.unified)):
        return False
    idle = replace(setup, card=replace(card, free_bytes=card.total_bytes))
    settings = within_ceilings(idle, typed, policy).settings
    wanted = setup.utilization(settings) * card.total_bytes + CUDA_CONTEXT_BYTES
    if settings.kv_cache_bytes and setup.model:
        wanted = max(wanted, footprint_bytes(setup, settings, settings.kv_cache_bytes))
    return card.free_bytes < min(wanted, card.total_bytes - NEIGHBOUR_BYTES)


class WaitForOthers:
    """For --safe-wait-for-gpu: until no other process holds the memory or the port that this start would take."""

    def __init__(
        self,
        machine: Machine,
        typed: VllmSettings,
        safe_options: SafeOptions,
        address: Address | None,
        console: Console,
    ) -> None:
        self._machine, self._typed, self._safe_options, self._console = machine, typed, safe_options, console
        self._address = address if address and address.protocol != "none" else None
        self._began = time.monotonic()
        if not machine.setup.card:
            console.warn(f"--safe-wait-for-gpu cannot be applied to memory: {machine.no_gpus_because}")

    def obstacle(self) -> str | None:
        self._machine.read_gpus(self._typed)
        if (card := self._machine.setup.card) and _is_in_the_way(self._machine, self._typed, self._safe_options.policy):
            return f"{size(card.neighbour_bytes)} of the GPU"
        return str(self._address) if self._address and host.port_is_taken(self._address) else None

    def until_clear(self) -> bool:
        """False once the time is up."""
        if not (held := self.obstacle()):
            return True
        deadline = self._began + self._safe_options.wait_for_gpu
        left = duration(max(0, deadline - time.monotonic()))
        self._console.say(f"other processes hold {held}; waiting up to {left} for them to release it")
        while held and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            held = self.obstacle()
        if held:
            self._console.say(f"they still hold {held}; starting with what is free")
        else:
            self._console.say(f"the GPU has room after {duration(time.monotonic() - self._began)}")
        return not held
