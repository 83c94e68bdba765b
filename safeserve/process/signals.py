"""Signals. Imported before anything slow: a PID 1 without handlers does not even die of SIGTERM."""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from safeserve.errors import Stopped

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
SUSPENDS = (signal.SIGTSTP, signal.SIGTTIN)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_MAY_STAY_IGNORED = (signal.SIGHUP, *SUSPENDS)  # so that `nohup` keeps its meaning


class Signals:
    """Raises Stopped at once, except while a server is alive, when signals wait to be forwarded to it."""

    def __init__(self) -> None:
        self._pending: list[int] = []
        self._holding = False
        self.stopped_by: int | None = None  # the first signal that asked for a stop
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # It only has to end a sleep.
        for number in (*STOPS, *_PASSED_ON, *SUSPENDS):
            if number not in _MAY_STAY_IGNORED or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._receive)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self.stopped_by = self.stopped_by or (number if number in STOPS else None)
        if self._holding:
            self._pending.append(number)
        elif number in STOPS:
            self._holding = True  # A second signal must not interrupt the way out.
            raise Stopped
        elif number in SUSPENDS:
            self.suspend(number)

    def suspend(self, number: int) -> None:
        """Do what the signal does without a handler. Returns when the job is continued."""
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._receive)

    @property
    def stop_is_pending(self) -> bool:
        return any(number in STOPS for number in self._pending)

    def take(self) -> list[int]:
        taken = []
        while self._pending:
            taken.append(self._pending.pop(0))
        return taken

    def hold(self) -> None:
        self._holding = True

    def release(self) -> None:
        self._holding = False
        if any(number in STOPS for number in self.take()):
            self._receive(signal.SIGTERM, None)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A stop takes effect at the end of the block."""
        self.hold()
        try:
            yield
        finally:
            self.release()

    def sleep(self, seconds: float) -> None:
        """Until a signal, a child's exit, `wake` or the time."""
        if select.select([self._wake_read], [], [], seconds)[0]:
            os.read(self._wake_read, 4096)

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")
