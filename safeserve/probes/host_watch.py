"""Watching the RAM that a GPU shares with the host. Running out of it freezes the machine, with no error."""

import time
from dataclasses import replace

import psutil

from safeserve.diagnosis.stages import Stage
from safeserve.process.server import Abort, Server
from safeserve.units import GIB, MIB, size

# 2 GiB on a DGX Spark, where healthy servers idle at 5, and less on a small board.
_MARK_SHARE, _LOWEST_MARK_BYTES, _HIGHEST_MARK_BYTES = 1 / 60, 256 * MIB, 2 * GIB
# Loading weights dips below the mark for moments, while the kernel drops its page cache.
_PATIENCE_SECONDS = 2


class HostWatch:
    """It goes by MemAvailable, which counts the page cache as free."""

    def __init__(self, server: Server, is_on: bool) -> None:
        self._server, self._is_on = server, is_on
        self._mark = min(_HIGHEST_MARK_BYTES, max(_LOWEST_MARK_BYTES, _MARK_SHARE * psutil.virtual_memory().total))
        self._low_since: float | None = None
        self._has_warned = False

    def _starvation(self) -> str | None:
        if not self._is_on:
            return None
        available, now = psutil.virtual_memory().available, time.monotonic()
        self._low_since = (self._low_since or now) if available < self._mark else None
        if self._low_since is None or now - self._low_since < _PATIENCE_SECONDS:
            return None
        return f"the host had only {size(available)} available, and freezes when it runs out"

    def while_starting(self) -> None:
        if cause := self._starvation():
            self._server.console.say(f"ending this start: {cause}")
            so_far = self._server.transcript.reader.so_far()
            raise Abort(diagnosis=replace(so_far, stage=Stage.HOST_MEMORY, cause=cause))

    def while_serving(self) -> None:
        """Requests are in flight, so it only warns, once for each spell."""
        if (cause := self._starvation()) and not self._has_warned:
            self._server.console.warn(f"{cause}. Lower --gpu-memory-utilization, or raise --safe-host-reserve")
        self._has_warned = bool(cause)
