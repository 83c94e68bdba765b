"""What `plan`, `tune` and `profile check` share when they are given --rehearse."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from safeserve.budget.cards import KnownCard
from safeserve.emulator import EmulatorError
from safeserve.errors import Exit, SafeserveError, UsageError
from safeserve.preflight.program import find_vllm
from safeserve.process.signals import Signals
from safeserve.safe_options import read_safe_options

if TYPE_CHECKING:
    from safeserve.run.session import Session

T = TypeVar("T")


def the_one_card(names: Sequence[str]) -> str:
    if len(names) != 1 or names[0] in ("any", "list"):
        raise UsageError("--rehearse emulates one kind of GPU: name it, as in --gpu H100")
    return names[0]


def rehearse(
    words: Sequence[str],
    signals: Signals,
    card: KnownCard,
    job: "Callable[[Session], T]",
    *,
    margin_bytes: int = 0,
    needs_all_of_it: bool = True,
) -> T:
    """Raises EmulatorError for what cannot be rehearsed, and whatever `supervise` raises."""
    safe_options, _ = read_safe_options(words)
    if sys.platform != "linux":
        raise EmulatorError("the emulator runs only on Linux, as vLLM does")
    # These import only on Linux.
    from safeserve.cli.supervised import supervise
    from safeserve.emulator.limits import environment_of
    from safeserve.emulator.machine import Cards
    from safeserve.run.rehearsing import rehearsing

    cards = Cards(card, margin_bytes=margin_bytes)
    try:
        program = find_vllm(safe_options.vllm)
    except SafeserveError as error:
        raise EmulatorError(str(error)) if error.code == Exit.NO_VLLM else error from None
    environment_of(program)  # Before anything runs a wrapper, even to ask for its version.
    results: list[T] = []
    limits: list[EmulatorError] = []

    def on_the_emulated_card(session: "Session") -> None:
        try:
            with rehearsing(session, cards, needs_all_of_it=needs_all_of_it):
                results.append(job(session))
        except EmulatorError as error:
            error.args = (session.console.scrub(str(error)),)
            limits.append(error)

    supervise("rehearse", words, signals, on_the_emulated_card, card.idle())
    if limits:
        raise limits[0]
    return results[0]
