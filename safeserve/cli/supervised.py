"""What the commands that run vLLM share: signals first, then one boundary that reports through the console."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from safeserve.errors import Exit, SafeserveError, Stopped

if TYPE_CHECKING:
    from safeserve.run.session import Session


def supervise(words: Sequence[str], job: "Callable[[Session], object]") -> int:
    if os.name != "posix":
        raise SafeserveError("serving needs Linux, as vLLM does; `plan` and `diagnose` run anywhere", Exit.USAGE)
    from safeserve.process.signals import Signals

    signals = Signals()

    from safeserve.process.tree import adopt_orphans
    from safeserve.report.console import Console
    from safeserve.run.session import Session
    from safeserve.settings import read_settings

    console, stopped = Console(), False
    try:
        if sys.platform == "linux":
            adopt_orphans()
        settings, rest = read_settings(words)
        job(Session.open(rest, settings, console, signals))
    except Stopped:
        stopped = True
        console.event("stopped")
    except SafeserveError as error:
        signals.hold()
        console.give_up(str(error), error.code)
        return error.code
    finally:
        signals.hold()
        console.close(lambda: stopped or signals.stop_is_pending)
    return Exit.OK
