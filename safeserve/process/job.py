"""The command that `safeserve run` runs against the server."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from safeserve.errors import UsageError, shell_status
from safeserve.files import reason
from safeserve.process.signals import Signals
from safeserve.process.tree import Tree

# For a job to save what it has, once it has been told to stop. Docker allows as long.
_GRACE_SECONDS = 10
# A terminal sends these to every process in its foreground, so there the job has had them already.
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


class JobEnded(Exception):
    """The server is no longer needed."""


def _is_in_the_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class Job:
    def __init__(self, argv: Sequence[str], signals: Signals) -> None:
        self._argv, self._signals = argv, signals
        self._tree: Tree | None = None

    @property
    def has_started(self) -> bool:
        return self._tree is not None

    @property
    def exit_code(self) -> int | None:
        status = self._tree.poll() if self._tree else None
        return None if status is None else shell_status(status)

    def start(self, environ: Mapping[str, str]) -> None:
        """It keeps safeserve's standard streams and process group, so that it can read from a terminal."""
        try:
            self._tree = Tree(self._argv, environ)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot run {self._argv[0]}: {reason(error)}") from None

    def raise_if_ended(self) -> None:
        if self.exit_code is not None:
            raise JobEnded

    def pass_on(self, number: int) -> None:
        if self._tree:
            self._tree.signal_leader(number)

    def stop(self, number: int) -> None:
        """Ends all of its processes. A further Ctrl-C cuts its time short."""
        if not self._tree or self._tree.ended:
            return
        self._signals.hold()
        self._tree.members.alive()  # Note who belongs while their parents still show it.
        if not (number in _FROM_THE_KEYBOARD and _is_in_the_foreground()):
            self.pass_on(number)
        deadline, is_urgent = time.monotonic() + _GRACE_SECONDS, False
        while self.exit_code is None and time.monotonic() < deadline and not is_urgent:
            self._signals.sleep(0.2)
            is_urgent = signal.SIGINT in self._signals.take()
        self._tree.end(politely=not is_urgent)
