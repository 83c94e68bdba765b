"""What the commands that run vLLM share: signals first, then one boundary that reports through the console."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from safeserve.errors import Exit, SafeserveError, Stopped
from safeserve.report.style import Tone

if TYPE_CHECKING:
    from safeserve.budget.setup import Card
    from safeserve.run.session import Session


def require_linux() -> None:
    if os.name != "posix":
        raise SafeserveError("this needs Linux, as vLLM does; `plan` and `diagnose` run anywhere", Exit.USAGE)


def supervise(
    name: str, words: Sequence[str], job: "Callable[[Session], object]", emulated: "Card | None" = None
) -> int:
    require_linux()
    from safeserve.process.signals import Signals

    signals = Signals()

    from safeserve.process.tree import adopt_orphans
    from safeserve.report.console import Console
    from safeserve.run.session import Session

    console, stopped = Console(), False
    try:
        if sys.platform == "linux":
            adopt_orphans()
        job(Session.open(name, words, console, signals, emulated))
        console.event("finished")
    except Stopped:
        stopped = True
        console.event("stopped")
    except SafeserveError as error:
        signals.hold()
        console.event("gave_up", str(error), Tone.BAD, exit_code=int(error.code), message=str(error))
        return error.code
    finally:
        signals.hold()
        console.close(lambda: stopped or signals.stop_is_pending)
    return Exit.OK
