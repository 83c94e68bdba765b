"""What the commands that run vLLM share: a session, whose end is told through its console."""

import sys
from collections.abc import Callable, Sequence

from safeserve.budget.setup import Card
from safeserve.errors import Exit, Reported, SafeserveError, Stopped, fault_in_words
from safeserve.process.signals import Signals
from safeserve.process.tree import adopt_orphans
from safeserve.report.console import Console
from safeserve.report.events import FinishedEvent, GaveUpEvent, StoppedEvent
from safeserve.report.style import Tone
from safeserve.run.session import Session


def supervise(
    name: str,
    words: Sequence[str],
    signals: Signals,
    job: Callable[[Session], int | None],
    emulated: Card | None = None,
) -> int:
    """Returns the exit code of work that was done. Raises Stopped, or Reported."""
    console = Console()
    try:
        try:
            if sys.platform == "linux":
                adopt_orphans()
            code = job(Session.open(name, words, console, signals, emulated))
        finally:
            signals.hold()
        console.tell(FinishedEvent(exit_code=code or Exit.OK))
    except Stopped:
        console.tell(StoppedEvent())
        raise
    except Exception as cause:
        error = cause if isinstance(cause, SafeserveError) else SafeserveError(fault_in_words(cause))
        text, ways_out = str(error), list(map(vars, error.ways_out))
        command = error.next_command
        event = GaveUpEvent(
            text=text, exit_code=int(error.code), message=text, ways_out=ways_out,
            next=command.argv if command else None, secrets=command.secrets if command else [],
        )  # fmt: skip
        console.tell(event, Tone.BAD)
        raise Reported(error.code) from None
    finally:
        console.close(lambda: bool(signals.stopped_by))
    if code is None:  # The command may go on, to print its answer.
        signals.release()
    return code or Exit.OK
