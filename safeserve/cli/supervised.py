"""What the commands that run vLLM share: signals first, then one boundary that reports through the console."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from safeserve.errors import Exit, SafeserveError, Stopped, shell_status
from safeserve.report.style import Tone

if TYPE_CHECKING:
    from safeserve.budget.setup import Card
    from safeserve.run.session import Session

# A server that is stopped has done its work. These have not, and a script must not take their end for success.
_CUT_SHORT_BY_A_STOP = ("run", "rehearse")


def require_linux() -> None:
    if os.name != "posix":
        raise SafeserveError("this needs Linux, as vLLM does; `plan` and `diagnose` run anywhere", Exit.USAGE)


def supervise(
    name: str, words: Sequence[str], job: "Callable[[Session], int | None]", emulated: "Card | None" = None
) -> int:
    require_linux()
    from safeserve.process.signals import Signals

    signals = Signals()

    from safeserve.process.tree import adopt_orphans
    from safeserve.report.console import Console
    from safeserve.report.events import FinishedEvent, GaveUpEvent, StoppedEvent
    from safeserve.run.session import Session

    console, stopped, code = Console(), False, None
    try:
        if sys.platform == "linux":
            adopt_orphans()
        code = job(Session.open(name, words, console, signals, emulated))
        console.tell(FinishedEvent(exit_code=code or Exit.OK))
    except Stopped as stop:
        stopped, code = True, stop.code
        if code is None and name in _CUT_SHORT_BY_A_STOP:
            code = shell_status(-(signals.stopped_by or 0))
        console.tell(StoppedEvent())
    except SafeserveError as error:
        signals.hold()
        text, ways_out = str(error), list(map(vars, error.ways_out))
        console.tell(GaveUpEvent(text=text, exit_code=int(error.code), message=text, ways_out=ways_out), Tone.BAD)
        return error.code
    finally:
        signals.hold()
        console.close(lambda: stopped or signals.stop_is_pending)
    return code or Exit.OK
