"""The command that `safeserve run` runs against the server."""

import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from safeserve.errors import Intended, UsageError, shell_status
from safeserve.files import reason
from safeserve.process.relay import Relay, signals_of
from safeserve.process.signals import SAME_SIGNAL_SECONDS, Signals
from safeserve.process.tree import Tree

# For a job to save what it has, once it has been told to stop. Docker allows as long.
_GRACE_SECONDS = 10


class JobEnded(Intended):
    """The server is no longer needed."""


class Job:
    def __init__(self, argv: Sequence[str], signals: Signals) -> None:
        self._argv, self._signals = argv, signals
        self._tree: Tree | None = None
        self._terminated: set[psutil.Process] = set()

    @property
    def has_started(self) -> bool:
        return self._tree is not None

    @property
    def exit_code(self) -> int | None:
        status = self._tree.poll() if self._tree else None
        return None if status is None else shell_status(status)

    def start(self, environ: Mapping[str, str]) -> None:
        """It keeps safeserve's standard streams and process group, so that it can read from a terminal."""
        relay = Relay()
        self._signals.listener = relay.hear
        if self._signals.stopped_by:
            return
        try:
            self._tree = Tree(self._argv, environ)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot run {self._argv[0]}: {reason(error)}") from None
        relay.start(self._tree)

    def raise_if_ended(self) -> None:
        """After a stop, what its first process has left behind may still be saving, and keeps its server."""
        if self.exit_code is not None and not self._signals.stopped_by:
            raise JobEnded

    def stop(self) -> None:
        """Gives all of its processes time to end, and then kills them. A second Ctrl-C cuts that time short."""
        if not self._tree or self._tree.ended:
            return
        self._signals.hold()
        if not (number := self._signals.stopped_by):  # Otherwise the relay sees to it.
            self._tree.members.signal(signal.SIGTERM)
        deadline = time.monotonic() + SAME_SIGNAL_SECONDS + _GRACE_SECONDS
        while (members := self._tree.members.alive()) and time.monotonic() < deadline:
            if number and number != signal.SIGTERM and self.exit_code is not None:
                self._terminate_those_that_ignore(number, members)
            self._signals.sleep(0.1)
            if signal.SIGINT in self._signals.take():
                if number:
                    break
                number = signal.SIGINT
        self._tree.end(politely=False)

    def _terminate_those_that_ignore(self, number: int, members: Sequence[psutil.Process]) -> None:
        """A shell starts its background commands with SIGINT ignored, so they would be killed without a warning."""
        for process in set(members) - self._terminated:
            if number in signals_of(process.pid, "SigIgn"):
                self._terminated.add(process)
                with suppress(psutil.Error):
                    process.terminate()
