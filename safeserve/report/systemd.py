"""Tells systemd how a `Type=notify` service is doing, by the protocol of sd_notify(3)."""

import socket
from contextlib import suppress

from safeserve.report.events import AttemptEvent, DiagnosisEvent, Event, GaveUpEvent, ReadyEvent, StoppedEvent
from safeserve.report.listening import Heartbeat, Listener
from safeserve.report.state import ServerState

SOCKET_VARIABLE = "NOTIFY_SOCKET"
# A start is limited by --safe-attempts and --safe-stall-timeout, so systemd's own limit is put off while it goes on.
# If safeserve itself hangs, the extensions stop and systemd ends it.
_EXTEND_EVERY_SECONDS, _EXTEND_BY_SECONDS = 10, 90
_LONGEST_STATUS = 300  # systemd drops a message of over 4,096 bytes


class Systemd(Listener):
    def __init__(self, address: str, state: ServerState) -> None:
        """An address that begins with @ is in the abstract namespace."""
        self._address, self._state = "\0" + address[1:] if address.startswith("@") else address, state
        self._last_failure = ""
        self._extend()
        self._heartbeat = Heartbeat(_EXTEND_EVERY_SECONDS, self._extend)

    def _send(self, *assignments: str) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto("\n".join(assignments).encode(errors="replace"), socket.MSG_DONTWAIT, self._address)

    def _extend(self) -> None:
        if not self._state.ready:
            self._send(f"EXTEND_TIMEOUT_USEC={_EXTEND_BY_SECONDS * 1_000_000}")

    def _show(self, status: str, *more: str) -> None:
        self._send(*more, f"STATUS={' '.join(status.split())[:_LONGEST_STATUS]}")

    def hear(self, event: Event) -> None:
        match event:
            case AttemptEvent():
                self._extend()
                self._show(f"{self._state.state}: attempt {event.attempt}{self._last_failure}")
            case DiagnosisEvent():
                self._last_failure = f"; attempt {event.attempt} {event.summary}"
                self._show(f"attempt {event.attempt} {event.summary}")
            case ReadyEvent():
                degraded = f", degraded: {'; '.join(event.degraded_because)}" if event.degraded else ""
                self._show(f"serving on {event.address}{degraded}", "READY=1")
            case GaveUpEvent():
                self._show(f"gave up: {event.message}")
            case StoppedEvent():
                self._show("stopped", "STOPPING=1")

    def close(self) -> None:
        self._heartbeat.stop()
