"""Signals. Imported before anything slow: a PID 1 without handlers does not even die of SIGTERM."""

import select
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from safeserve.errors import Stopped


def _named(*names: str) -> tuple[int, ...]:
    """Windows, where `plan` and `diagnose` run too, has only some."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


STOPS = _named("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
SUSPENDS = _named("SIGTSTP", "SIGTTIN")
PASSED_ON = _named("SIGUSR1", "SIGUSR2")
_MAY_STAY_IGNORED = (*_named("SIGHUP"), *SUSPENDS)  # so that `nohup` keeps its meaning
# Copies of a signal within this time are one: `timeout` signals its child, and then the whole process group.
SAME_SIGNAL_SECONDS = 0.2


class Signals:
    """Raises Stopped at once, except while they are held: at first, and while a server is alive that must be ended."""

    def __init__(self) -> None:
        self.stopped_by: int | None = None  # the first signal that asked for a stop
        self.listener: Callable[[int], None] | None = None  # It hears each at once, held or not, inside the handler.
        self._pending: list[int] = []
        self._holding = True
        self._received_at: dict[int, float] = {}
        self._wake_read, self._wake_write = socket.socketpair()
        self._wake_write.setblocking(False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wake_write.fileno(), warn_on_full_buffer=False)
        # SIGCHLD only has to end a sleep.
        self._earlier_handlers = {number: signal.signal(number, lambda *_: None) for number in _named("SIGCHLD")}
        for number in (*STOPS, *PASSED_ON, *SUSPENDS):
            if number not in _MAY_STAY_IGNORED or signal.getsignal(number) != signal.SIG_IGN:
                self._earlier_handlers[number] = signal.signal(number, self._receive)

    def restore(self) -> None:
        """For a caller whose process goes on."""
        signal.set_wakeup_fd(self._earlier_wakeup)
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        self._wake_read.close()
        self._wake_write.close()

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number not in SUSPENDS:
            if (now := time.monotonic()) < self._received_at.get(number, -1) + SAME_SIGNAL_SECONDS:
                return
            self._received_at[number] = now
            self.stopped_by = self.stopped_by or (number if number in STOPS else None)
            if self.listener:
                self.listener(number)
        if self._holding:
            self._pending.append(number)
        elif number in SUSPENDS:
            self.suspend(number)
        else:
            self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self.stopped_by:
            self._holding = True  # A second signal must not interrupt the way out.
            raise Stopped

    def suspend(self, number: int) -> None:
        """Do what the signal does without a handler. Returns when the job is continued."""
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._receive)

    def take(self) -> list[int]:
        taken = []
        while self._pending:
            taken.append(self._pending.pop(0))
        return taken

    def hold(self) -> None:
        self._holding = True

    def release(self) -> None:
        self._holding = False
        pending = self.take()
        self.raise_if_stopped()
        for number in set(pending).intersection(SUSPENDS):
            self.suspend(number)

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
            self._wake_read.recv(4096)

    def wake(self) -> None:
        with suppress(OSError):
            self._wake_write.send(b"\0")
