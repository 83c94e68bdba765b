"""What the commands that run vLLM share: signals first, then one boundary that reports through the console."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from safeserve.errors import Exit, SafeserveError, Stopped

if TYPE_CHECKING:
    from safeserve.launch.context import Context


def supervise(words: Sequence[str], job: "Callable[[Context], object]") -> int:
    if os.name != "posix":
        raise SafeserveError("serving needs Linux, as vLLM does; `plan` and `diagnose` run anywhere", Exit.USAGE)
    from safeserve.launch.signals import Signals

    signals = Signals()

    from safeserve.launch.console import Console
    from safeserve.launch.context import Context
    from safeserve.launch.tree import adopt_orphans
    from safeserve.settings import read_settings

    console = Console()
    try:
        if sys.platform == "linux":
            adopt_orphans()
        settings, rest = read_settings(words)
        job(Context.open(rest, settings, console, signals))
    except Stopped:
        console.event("stopped")
    except SafeserveError as error:
        signals.hold()
        console.give_up(str(error), error.code)
        return error.code
    finally:
        signals.hold()
        console.close()
    return Exit.OK
